"""Figures for Plotly, as plain data."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

Figure = dict[str, Any]
# Within the installed plotly package.
SCRIPT = "package_data/plotly.min.js"
Points = Sequence[tuple[float, float | None]]
# Legible on a light page and on a dark one.
_COLOURS = ("#3b82f6", "#d97706", "#10a37f", "#a855f7")
_FAINT, _TEXT, _GRID = "rgba(128,138,158,0.55)", "#7d879c", "rgba(128,138,158,0.18)"


def lines(
    series: Mapping[str, Points],
    x_title: str,
    y_title: str,
    *,
    beside: Mapping[str, Points] | None = None,
    is_time: bool = False,
) -> Figure:
    """`beside` is drawn faintly, for comparison. With `is_time`, x is Unix time."""

    def trace(name: str, points: Points, colour: str) -> Figure:
        return {
            "name": html.escape(name),  # Plotly reads tags in a name
            "x": [x * 1000 if is_time else x for x, _ in points],
            "y": [y for _, y in points],
            "mode": "lines" if len(points) > 30 else "lines+markers",
            "line": {"color": colour, "width": 1.2 if colour == _FAINT else 2.2},
            "marker": {"size": 3 if colour == _FAINT else 6},
            "showlegend": colour != _FAINT,
        }

    data = [trace(name, points, _FAINT) for name, points in (beside or {}).items()]
    data += [
        trace(name, points, _COLOURS[index % len(_COLOURS)])
        for index, (name, points) in enumerate(series.items())
    ]
    axis = {
        "gridcolor": _GRID,
        "zerolinecolor": _GRID,
        "ticklabelstandoff": 6,
        "automargin": True,
        "fixedrange": True,
    }
    x_kind = {"type": "date"} if is_time else {"rangemode": "tozero"}
    layout = {
        "xaxis": {**axis, **x_kind, "title": {"text": x_title}},
        "yaxis": {**axis, "rangemode": "tozero", "title": {"text": y_title}},
        "height": 280,
        "margin": {"l": 50, "r": 10, "t": 10, "b": 40},
        "font": {"color": _TEXT, "family": "system-ui, sans-serif", "size": 12},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "showlegend": len(series) > 1,
        "legend": {"orientation": "h", "y": 1.15},
    }
    return {"data": data, "layout": layout, "config": {"displayModeBar": False, "responsive": True}}
