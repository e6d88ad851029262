"""The charts on the pages of a worker and of a model."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Connection

from agent.control.fleet.bounds import bounded
from agent.control.fleet.figures import Figures, Series
from agent.control.fleet.workers import Worker
from agent.control.storage import series as stored
from agent.control.storage.rollups import MINUTE, Scope
from agent.render import charts
from agent.render.describe import LATENCY_TITLES, is_approximate
from agent.render.units import ABOUT
from agent.schema.figures import FIGURES

PERIODS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
_Read = Callable[[Figures], float | None]


class _Definition(NamedTuple):
    title: str
    # The figures of one chart share this unit.
    unit: str
    figures: dict[str, _Read]


def _charts_of_figures() -> dict[str, _Definition]:
    """Return the charts that the table of figures names, each under its first figure's name."""
    by_title: dict[str, tuple[str, _Definition]] = {}
    for row in FIGURES:
        if (kept := row.history) and kept.chart:
            new = (kept.name, _Definition(kept.chart, row.unit, {}))
            _, chart = by_title.setdefault(kept.chart, new)
            chart.figures[kept.line] = attrgetter(kept.name)
    return dict(by_title.values())


class History(NamedTuple):
    period: str
    step: int
    # By id: the title and the figure.
    charts: dict[str, tuple[str, charts.Figure]]


def history(
    connection: Connection,
    scope: Scope,
    name: str,
    members: Sequence[str],
    period: str | None,
    now: float,
    history_days: float,
) -> History:
    """Return the charts of a period, with the events of the workers in `members` marked."""
    if period not in PERIODS:
        # An hour, unless a shorter period shows all that there is.
        hour = stored.read(connection, scope, name, PERIODS["1h"], now, history_days).samples
        period = "15m" if hour and hour[0].time > now - PERIODS["15m"] else "1h"
    seconds = PERIODS[period]
    series = stored.read(connection, scope, name, seconds, now, history_days)
    found = stored.marks(connection, members, seconds, now)
    marks = [charts.Mark(each.time, each.kind, each.text) for each in found]
    step, by_time = series.step, {each.time: each.figures for each in series.samples}
    # A period without a sample is a gap in the line.
    times = range(int((now - seconds) // step * step), int(now) + 1, step)
    grid = [by_time.get(time) for time in times]
    is_merged = scope == "model" or step > MINUTE
    drawn = {}
    for key, chart in (_latency_charts(series, is_merged) | _charts_of_figures()).items():
        lines = {
            label: [read(figures) if figures else None for figures in grid]
            for label, read in chart.figures.items()
        }
        known = {label: line for label, line in lines.items() if line.count(None) < len(line)}
        if known:
            drawn[key] = (chart.title, charts.over_time(known, times, chart.unit, marks))
    return History(period, step, drawn)


def _latency_charts(series: Series, is_merged: bool) -> dict[str, _Definition]:
    def reader(name: str, statistic: str) -> _Read:
        return lambda figures: getattr(figures.latency.get(name), statistic, None)

    shown = {"highest p95": "p95", "mean": "mean"} if is_merged else {"p95": "p95", "p50": "p50"}
    definitions = {}
    for name, title in LATENCY_TITLES.items():
        if any(is_approximate(sample.figures.latency.get(name)) for sample in series.samples):
            title += f" ({ABOUT})"
        readers = {label: reader(name, statistic) for label, statistic in shown.items()}
        definitions[name] = _Definition(title, "s", readers)
    return definitions


def load_curve(worker: Worker, twins: Sequence[Worker]) -> charts.Figure | None:
    def curve(each: Worker) -> charts.Points:
        runs = each.status.calibration.runs if each.status.calibration else ()
        return sorted(
            (at, bounded(run.throughput) or 0) for run in runs if (at := bounded(run.concurrency))
        )

    result = worker.status.calibration
    if result is None or not curve(worker):
        return None
    beside = {twin.id: curve(twin) for twin in twins}
    own = {worker.id: curve(worker)}
    return charts.lines(own, "concurrent requests", result.runs[0].unit, beside=beside)
