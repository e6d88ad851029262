"""Turns stored samples into the lines and charts of a page."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from agent.control.dashboard.periods import Period
from agent.control.fleet.demand import TARGET_UTILIZATION, DemandPoint
from agent.control.fleet.figures import Figures, Sample
from agent.control.storage.series import Grid
from agent.render import time_charts
from agent.render.charts import COLOURS, Figure, Points
from agent.render.time_charts import AMBER, GREEN, Band, Line
from agent.render.units import percent
from agent.schema.figures import Combine

Read = Callable[[Figures], float | None]
# As in Prometheus, samples that are further apart than this are not joined.
_LOOKBACK = 300


class Chart(NamedTuple):
    id: str
    title: str
    figure: Figure
    # The names of its lines.
    names: list[str]
    is_flat_at_zero: bool


class History(NamedTuple):
    """The charts of a page."""

    period: Period
    grid: Grid
    # These answer the page's main question, and are drawn larger.
    leading: Sequence[Chart] = ()
    charts: Sequence[Chart] = ()
    # These are folded away.
    further: Sequence[Chart] = ()
    bands: Sequence[Band] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.leading or self.charts or self.further)


def chart_of(id: str, title: str, unit: str, lines: Sequence[Line], grid: Grid) -> list[Chart]:
    """Return the chart of the lines that have values, or nothing if none has."""
    coloured = [
        line._replace(colour=line.colour or COLOURS[index % len(COLOURS)])
        for index, line in enumerate(lines)
    ]
    known = [line for line in coloured if any(value is not None for _, value in line.points)]
    measured = [line for line in known if line.style != "limit"]
    if not measured:
        return []
    # The axis takes in the whole of the last sample.
    end = (grid.end // grid.step + 1) * grid.step if grid.end % grid.step else grid.end
    figure = time_charts.over_time(known, grid.start, end, unit)
    names = [line.name for line in known]
    return [Chart(id, title, figure, names, time_charts.is_flat_at_zero(measured))]


def points_of(values: Iterable[tuple[float, float | None]], grid: Grid) -> Points:
    """Return the points for values by their sample's start, with gaps where some are missing."""
    points: list[tuple[float, float | None]] = []
    for start, value in values:
        middle = start + grid.step / 2
        if points and middle - points[-1][0] > max(_LOOKBACK, grid.spacing):
            points.append((points[-1][0] + grid.step, None))
        points.append((middle, value))
    return points


def latency_reader(name: str, statistic: str) -> Read:
    return lambda figures: getattr(figures.latency.get(name), statistic, None)


def sampled(samples: Sequence[Sample], read: Read, grid: Grid) -> Points:
    return points_of(((sample.time, read(sample.figures)) for sample in samples), grid)


def combined(values: Iterable[tuple[float, float | None]], combine: Combine, grid: Grid) -> Points:
    """Return the points of values of which several may fall into one sample."""
    by_start: dict[float, list[float]] = defaultdict(list)
    for time, value in values:
        known = by_start[time // grid.step * grid.step]
        if value is not None:
            known.append(value)
    merged = ((start, combine(known) if known else None) for start, known in by_start.items())
    return points_of(sorted(merged, key=lambda point: point[0]), grid)


def total_of(samples: Iterable[Sample], figure: str, grid: Grid) -> Points:
    """Return the sum of a figure over the samples of several models."""
    return combined(((each.time, getattr(each.figures, figure)) for each in samples), sum, grid)


def serving_in(minute: DemandPoint) -> int | None:
    """Return how many workers served. An earlier release did not store that in an outage."""
    if minute.serving_now is not None:
        return minute.serving_now
    return None if minute.is_held else minute.serving


def total_serving(minutes: Iterable[DemandPoint], grid: Grid) -> Points:
    """Return the workers that served any model, from one minute of each for every sample."""
    return combined(((minute.time, serving_in(minute)) for minute in minutes), sum, grid)


def capacity_in(minute: DemandPoint) -> float | None:
    serving = serving_in(minute)
    if not serving:
        return serving
    return minute.worker_capacity and minute.worker_capacity * serving


def demand_against_capacity(
    id: str, title: str, minutes: Sequence[DemandPoint], grid: Grid
) -> list[Chart]:
    """A long sample has its highest demand and its lowest capacity, so that no shortage is lost."""
    demand = combined(((each.time, each.requests_per_second) for each in minutes), max, grid)
    capacity = combined(((each.time, capacity_in(each)) for each in minutes), min, grid)
    target = [(time, value and value * TARGET_UTILIZATION) for time, value in capacity]
    lines = [
        Line("demand", demand, style="area"),
        Line("capacity", capacity, GREEN),
        Line(f"{percent(TARGET_UTILIZATION)} target", target, AMBER, "limit"),
    ]
    return chart_of(id, title, "", lines, grid)
