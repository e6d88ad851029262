"""What is usual for a worker and for the fleet: the median of the last day."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection

from agent.control.dashboard import lines
from agent.control.storage import series
from agent.control.storage.rollups import LONG_STEP, MINUTE
from agent.control.storage.series import Grid
from agent.render.describe import LATENCY_TITLES
from agent.schema.status import Recent

_DAY = 86400
# The latest minutes are what is compared with the usual ones, so they are not among them.
_LATEST = 300
_MIN_SAMPLES = 5
_MAX_FLEET_SAMPLES = 2000
# A p95 is unusual at so many times its usual value, if it is that of enough requests.
_UNUSUAL = 3.0
_MIN_REQUESTS = 10


class Usual(NamedTuple):
    """A figure is None until there is enough history."""

    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    error_ratio: float | None = None
    waiting: float | None = None
    serving: float | None = None
    # By the latency's name.
    p95: dict[str, float | None] = {}


class Slowdown(NamedTuple):
    title: str
    p95: float
    usual: float


def of_worker(connection: Connection, name: str, now: float) -> Usual:
    grid = Grid(now - _DAY, now - _LATEST, MINUTE)
    samples = series.samples(connection, "worker", [name], grid)[name]

    def of(figure: str) -> float | None:
        return _median(getattr(sample.figures, figure) for sample in samples)

    def p95(latency: str) -> float | None:
        read = lines.latency_reader(latency, "p95")
        return _median(read(sample.figures) for sample in samples)

    return Usual(
        requests_per_second=of("requests_per_second"),
        output_tokens_per_second=of("output_tokens_per_second"),
        error_ratio=of("error_ratio"),
        waiting=of("waiting"),
        p95={latency: p95(latency) for latency in ("ttft", "e2e")},
    )


def of_fleet(connection: Connection, names: list[str], now: float) -> Usual:
    """Return what is usual for these models together."""
    grid = Grid(now - _DAY, now - _LATEST, LONG_STEP).within(_MAX_FLEET_SAMPLES, len(names))
    demand = series.demand_of(connection, names, grid)
    minutes = [minute for own in demand.values() for minute in own]
    by_model = series.samples(connection, "model", names, grid)
    samples = [sample for own in by_model.values() for sample in own]
    succeeded = dict(lines.total_of(samples, "requests_per_second", grid))
    failed = dict(lines.total_of(samples, "failures_per_second", grid))
    return Usual(
        requests_per_second=_median(succeeded.values()),
        error_ratio=_median(_failed_share(succeeded[time], failed.get(time)) for time in succeeded),
        serving=_median(count for _, count in lines.total_serving(minutes, grid)),
    )


def _failed_share(succeeded: float | None, failed: float | None) -> float | None:
    if succeeded is None or failed is None or not succeeded + failed:
        return None
    return failed / (succeeded + failed)


def slowdowns(recent: Recent | None, usual: Usual) -> dict[str, Slowdown]:
    """Return the latencies that are far above their usual values, by name."""
    found = {}
    for name, usual_p95 in usual.p95.items():
        latency = getattr(recent.latency, name) if recent else None
        if not (latency and usual_p95) or latency.count < _MIN_REQUESTS:
            continue
        if latency.p95 >= _UNUSUAL * usual_p95:
            found[name] = Slowdown(LATENCY_TITLES[name], latency.p95, usual_p95)
    return found


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if len(known) >= _MIN_SAMPLES else None
