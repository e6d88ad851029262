"""Figures for Plotly, as plain data."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

Figure = dict[str, Any]
Points = Sequence[tuple[float, float | None]]
# Legible on a light page and on a dark one.
COLOURS = ("#3b82f6", "#d97706", "#10a37f", "#a855f7", "#0ea5b7", "#db4f9b", "#8a9a1f", "#a1704b")
FAINT = "rgba(128,138,158,0.55)"
_TEXT = "#7d879c"
_GRID = "rgba(128,138,158,0.18)"
AXIS = {"gridcolor": _GRID, "zerolinecolor": _GRID, "ticklabelstandoff": 6, "automargin": True}


def lines(
    series: Mapping[str, Points],
    x_title: str,
    y_title: str,
    *,
    beside: Mapping[str, Points] | None = None,
) -> Figure:
    """`beside` is drawn faintly, for comparison."""

    def trace(name: str, points: Points, colour: str) -> Figure:
        return {
            "name": html.escape(name),  # Plotly reads tags in a name
            "x": [x for x, _ in points],
            "y": [y for _, y in points],
            "mode": "lines" if len(points) > 30 else "lines+markers",
            "line": {"color": colour, "width": 1.2 if colour == FAINT else 2.2},
            "marker": {"size": 3 if colour == FAINT else 6},
            "showlegend": colour != FAINT,
        }

    data = [trace(name, points, FAINT) for name, points in (beside or {}).items()]
    data += [
        trace(name, points, COLOURS[index % len(COLOURS)])
        for index, (name, points) in enumerate(series.items())
    ]
    return figure_of(
        data,
        xaxis={**AXIS, "rangemode": "tozero", "title": {"text": x_title}},
        yaxis={**AXIS, "rangemode": "tozero", "title": {"text": y_title}, "fixedrange": True},
        height=280,
        margin={"l": 50, "r": 10, "t": 10, "b": 40},
        showlegend=len(series) > 1,
    )


def figure_of(data: list[Figure], **layout: object) -> Figure:
    """Return a figure of these traces, in the style that all our charts share."""
    common = {
        "font": {"color": _TEXT, "family": "system-ui, sans-serif", "size": 12},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        # With this, a redraw keeps the user's zoom and choice of lines.
        "uirevision": 1,
    }
    config = {"displayModeBar": False, "responsive": True, "showTips": False}
    return {"data": data, "layout": common | layout, "config": config}
