"""Figures for Plotly, as plain data."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

Figure = dict[str, Any]
Points = Sequence[tuple[float, float | None]]
# Legible on a light page and on a dark one.
_COLOURS = ("#3b82f6", "#d97706", "#10a37f", "#a855f7")
_FAINT = "rgba(128,138,158,0.55)"
_TEXT = "#7d879c"
_GRID = "rgba(128,138,158,0.18)"
_MARKS = {
    "start": ("#10a37f", "triangle-right"),
    "incident": ("#e5484d", "x"),
    "finding": ("#a855f7", "diamond"),
}
_AXIS = {"gridcolor": _GRID, "zerolinecolor": _GRID, "ticklabelstandoff": 6, "automargin": True}


class Mark(NamedTuple):
    time: float
    # start, incident or finding.
    kind: str
    text: str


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
            "line": {"color": colour, "width": 1.2 if colour == _FAINT else 2.2},
            "marker": {"size": 3 if colour == _FAINT else 6},
            "showlegend": colour != _FAINT,
        }

    data = [trace(name, points, _FAINT) for name, points in (beside or {}).items()]
    data += [
        trace(name, points, _COLOURS[index % len(_COLOURS)])
        for index, (name, points) in enumerate(series.items())
    ]
    return _figure(
        data,
        xaxis={**_AXIS, "rangemode": "tozero", "title": {"text": x_title}},
        yaxis={**_AXIS, "rangemode": "tozero", "title": {"text": y_title}, "fixedrange": True},
        height=280,
        margin={"l": 50, "r": 10, "t": 10, "b": 40},
        showlegend=len(series) > 1,
    )


def over_time(
    series: Mapping[str, Sequence[float | None]], times: range, unit: str, marks: Sequence[Mark]
) -> Figure:
    """Each series has a value, or None for a gap, at each of the Unix times in `times`."""
    data: list[Figure] = [
        {
            "name": name,
            "uid": name.replace(" ", "-"),
            # A value stands in the middle of its period.
            "x0": (times.start + times.step / 2) * 1000,
            "dx": times.step * 1000,
            "y": [value and float(f"{value:.4g}") for value in values],
            "mode": "lines+markers" if _has_lone_value(values) else "lines",
            "line": {"color": _COLOURS[index % len(_COLOURS)], "width": 1.8},
            "marker": {"size": 4},
        }
        for index, (name, values) in enumerate(series.items())
    ]
    shapes = []
    for kind in _MARKS:
        if of_kind := [mark for mark in marks if mark.kind == kind]:
            data.append(_mark_trace(kind, of_kind))
            shapes.append(_mark_lines(kind, of_kind))
    ticks = {"tickformat": ".3~%"} if unit == "%" else {"ticksuffix": f" {unit}".rstrip()}
    if unit == "s":
        ticks = {"tickformat": "~s", "ticksuffix": "s"}
    # Amounts that are all zero would otherwise get an axis that goes below zero.
    is_zero = not any(value for values in series.values() for value in values)
    extent = {"range": [0, 1]} if is_zero else {"rangemode": "tozero"}
    period = [times.start * 1000, (times[-1] + times.step) * 1000]
    return _figure(
        data,
        xaxis={**_AXIS, "type": "date", "range": period, "nticks": 6},
        yaxis={**_AXIS, **ticks, **extent, "fixedrange": True, "nticks": 5, "domain": [0, 0.9]},
        # The marks have a strip of their own, above the lines.
        yaxis2={"domain": [0.9, 1], "range": [0, 1], "visible": False, "fixedrange": True},
        shapes=shapes,
        height=210,
        margin={"l": 52, "r": 10, "t": 28, "b": 30},
        showlegend=True,
        hovermode="x",
    )


def _has_lone_value(values: Sequence[float | None]) -> bool:
    """A line cannot show a value that has gaps on both sides."""
    known = [False, *(value is not None for value in values), False]
    return any(known[at] and not (known[at - 1] or known[at + 1]) for at in range(len(values) + 1))


def _mark_trace(kind: str, marks: Sequence[Mark]) -> Figure:
    colour, symbol = _MARKS[kind]
    wrapped = (textwrap.wrap(mark.text, 44, max_lines=6) for mark in marks)
    return {
        "name": kind,
        "uid": kind,
        "x": [mark.time * 1000 for mark in marks],
        "y": [0.5] * len(marks),
        "yaxis": "y2",
        "text": ["<br>".join(html.escape(line, quote=False) for line in each) for each in wrapped],
        "hoverinfo": "text",
        "mode": "markers",
        "marker": {"color": colour, "symbol": symbol, "size": 8},
        "showlegend": False,
    }


def _mark_lines(kind: str, marks: Sequence[Mark]) -> Figure:
    times = (f"{datetime.fromtimestamp(mark.time, UTC):%Y-%m-%d_%H:%M:%S}" for mark in marks)
    return {
        "type": "path",
        "path": " ".join(f"M{time},0 L{time},0.92" for time in times),
        "yref": "paper",
        "line": {"color": _MARKS[kind][0], "width": 0.7},
        "opacity": 0.6,
    }


def _figure(data: list[Figure], **layout: object) -> Figure:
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
