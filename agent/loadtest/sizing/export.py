"""A plan as one HTML file, with the latency against the load for a few sizes of the fleet."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from agent.loadtest.saved.result import SavedResult
from agent.loadtest.saved.source import merged_sources
from agent.loadtest.sizing.fleet import HOURS_IN_A_MONTH, Planner, Sizing
from agent.loadtest.sizing.words import conclusions, price
from agent.render import charts
from agent.render.describe import LATENCY_TITLES
from agent.render.pages import render
from agent.render.units import plural
from agent.schema.capacity import Slo

# The shares of a worker's full throughput at which the curves are worked out.
_LOADS = [step / 40 for step in range(1, 40)]
# The other sizes of the fleet, as multiples of the planned one.
_SMALLER = 0.75
_LARGER = (1.25, 1.5, 2.0)
_SIZES = 4
_HOUR = 3600


class _Fleet(NamedTuple):
    workers: int
    utilization: float
    # The p95 of each latency at the planned rate. None if that overloads the workers.
    latency: Slo | None
    usd_per_month: float | None


def as_html(planner: Planner, sizing: Sizing, results: Sequence[SavedResult]) -> str:
    fleets = _fleets(planner, sizing)
    figures = _latency_figures(planner, sizing, fleets) if fleets else {}
    if len(planner.workload.rates) > 1:
        figures["Recorded traffic"] = _traffic_figure(planner.workload.rates)
    return render(
        "plan.html",
        sizing=sizing,
        conclusions=conclusions(planner, sizing),
        policy=planner.policy,
        fleets=fleets,
        figures=figures,
        results=results,
        sources=merged_sources(results),
        price=price,
        hours_in_a_month=HOURS_IN_A_MONTH,
        now=time.time(),
    )


def _fleets(planner: Planner, sizing: Sizing) -> list[_Fleet]:
    """Return the planned fleet, the same without its spare workers, and some other sizes."""
    planned, capacity = sizing.workers_needed, sizing.requests_per_second_per_worker
    if not (planned and capacity):
        return []
    serving = planned - sizing.spare
    larger = [math.ceil(factor * planned) for factor in _LARGER]
    wanted = [planned, serving, max(1, math.floor(_SMALLER * serving)), *larger, planned + 2]
    rate = sizing.requests_per_second
    return [
        _Fleet(
            workers=workers,
            utilization=rate / workers / capacity,
            latency=planner.latency(rate / workers),
            usd_per_month=planner.usd_per_month(workers),
        )
        for workers in sorted(list(dict.fromkeys(wanted))[:_SIZES])
    ]


def _latency_figures(
    planner: Planner, sizing: Sizing, fleets: list[_Fleet]
) -> dict[str, charts.Figure]:
    saturated = planner.capacity(Slo())
    rates = [load * saturated.requests_per_second for load in _LOADS] if saturated else []
    # Workers share the load evenly, so one worker's curve serves for every size.
    curve = [(rate, p95) for rate in rates if (p95 := planner.latency(rate))]
    figures = {}
    for index, name in enumerate(Slo._fields):
        if not any(p95[index] for _, p95 in curve):
            continue
        series = {
            plural(fleet.workers, "worker"): [
                (round(fleet.workers * rate, 4), p95[index]) for rate, p95 in curve
            ]
            for fleet in fleets
        }
        figure = charts.lines(series, "requests/s, for all workers together", "seconds")
        _mark(figure, "peak", x=sizing.requests_per_second)
        if limit := planner.policy.slo[index]:
            _mark(figure, "limit", y=limit)
        # Latency has no bound near the capacity, and would flatten the part that matters.
        usable = [p95[index] or 0 for _, p95 in curve[: int(0.9 * len(curve)) + 1]]
        figure["layout"]["yaxis"]["range"] = [0, 1.25 * max(limit or 0, *usable)]
        figures[f"{LATENCY_TITLES[name]}, p95"] = figure
    return figures


def _traffic_figure(rates: Sequence[tuple[float, float]]) -> charts.Figure:
    unit, seconds = ("hours", _HOUR) if rates[-1][0] > 3 * _HOUR else ("minutes", 60)
    points = [(offset / seconds, round(rate, 4)) for offset, rate in rates]
    return charts.lines({"arrivals": points}, f"{unit} from the start", "requests/s")


def _mark(figure: charts.Figure, text: str, x: float | None = None, y: float | None = None) -> None:
    """Draw a dotted line across the chart, at `x` or at `y`."""
    place = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
    anchors = {"xanchor": "left", "yanchor": "top"}
    if x is None:
        place = {"y0": y, "y1": y, "xref": "paper", "x0": 0, "x1": 1}
        anchors = {"xanchor": "right", "yanchor": "bottom"}
    line = {"dash": "dot", "width": 1.5, "color": figure["layout"]["font"]["color"]}
    label = {"text": text, "textposition": "end", "textangle": 0, **anchors}
    shape = {"type": "line", **place, "line": line, "label": label}
    figure["layout"].setdefault("shapes", []).append(shape)
