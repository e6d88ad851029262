"""The figures that history keeps for each minute, and how they add up over time and workers."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import msgspec

from agent.control.fleet.bounds import bounded
from agent.schema.figures import FIGURES, Combine, lookup, mean
from agent.schema.hardware import engine_gpus
from agent.schema.histogram import Latency
from agent.schema.status import Latencies, LiveStatus

_KEPT = [(row.history, row) for row in FIGURES if row.history]


class _Figures(msgspec.Struct, omit_defaults=True, gc=False):
    latency: dict[str, Latency] = {}


if TYPE_CHECKING:
    Figures = _Figures
else:
    # It has a field for each row of the table that has a history. An unknown figure is left out.
    Figures = msgspec.defstruct(
        "Figures",
        [
            (kept.name, Annotated[float | None, msgspec.Meta(description=row.help)], None)
            for kept, row in _KEPT
        ],
        bases=(_Figures,),
    )


class Sample(msgspec.Struct):
    # The start of the period.
    time: float
    figures: Figures


class Series(msgspec.Struct):
    # The length of each sample's period, in seconds.
    step: int
    samples: list[Sample]


def figures_of(**values: float | None) -> Figures:
    """Return the figures that have these names in the table."""
    return msgspec.structs.replace(Figures(), **values)


def read(status: LiveStatus, path: str, over_gpus: Combine = mean) -> float | None:
    """Return a figure of the status, or None if it is unknown or nonsense."""
    if not path.startswith("gpus."):
        return bounded(lookup(status, path))
    values = (lookup(gpu, path.removeprefix("gpus.")) for gpu in engine_gpus(status.gpus))
    known = [value for value in values if bounded(value) is not None]
    return bounded(over_gpus(known)) if known else None


def of_minute(status: LiveStatus, errors: float | None) -> Figures:
    """Return the figures of the minute that a report ends, in which `errors` were counted."""
    values = {
        kept.name: read(status, row.path, kept.merge.over_workers)
        for kept, row in _KEPT
        if row.path
    }
    latencies = {}
    if traffic := status.last_minute:
        failed = bounded(traffic.failed)
        if abandoned := bounded(traffic.abandoned):
            failed = (failed or 0) + abandoned
        values["failures_per_second"] = _rate(failed, traffic.seconds)
        values["preemptions_per_second"] = _rate(bounded(traffic.preemptions), traffic.seconds)
        latencies = msgspec.structs.asdict(traffic.latency)
    figures = figures_of(errors_per_minute=errors, **values)
    figures.latency = {name: kept for name in latencies if (kept := of_latency(latencies[name]))}
    return figures


def _rate(count: float | None, seconds: float) -> float | None:
    return None if count is None or seconds <= 1e-3 else round(count / seconds, 4)


def of_latency(latency: Latency | None) -> Latency | None:
    """Return the part of a latency that the server keeps, or None if it is nonsense."""
    if latency is None or not 0 < latency.count < 1e15:
        return None
    if not all(0 <= time < 1e9 for time in (latency.mean, latency.p50, latency.p95, latency.p99)):
        return None
    return msgspec.structs.replace(latency, sum=math.nan, p90=math.nan)


def merge(parts: Sequence[Figures], *, over_time: bool) -> Figures:
    """Return the figures of several periods together, or else of several workers."""
    merged = Figures()
    for (name, rule, _, _), _ in _KEPT:
        known = [part for part in parts if getattr(part, name) is not None]
        values = [getattr(part, name) for part in known]
        weights = [
            sum(getattr(part, by) or 0 for by in rule.weights) for part in known if rule.weights
        ]
        if any(weights):
            setattr(merged, name, round(fmean(values, weights), 6))
        elif values and not rule.weights:
            combine = rule.over_time if over_time else rule.over_workers
            setattr(merged, name, round(combine(values), 6))
    for name in Latencies.__struct_fields__:
        if latencies := [part.latency[name] for part in parts if name in part.latency]:
            merged.latency[name] = merge_latencies(latencies)
    return merged


def merge_latencies(parts: Sequence[Latency]) -> Latency:
    """Return the exact mean and the highest percentiles, since those cannot be averaged."""
    count = sum(part.count for part in parts)
    return Latency(
        count=count,
        mean=round(sum(part.mean * part.count for part in parts) / count, 9),
        p50=max(part.p50 for part in parts),
        p95=max(part.p95 for part in parts),
        p99=max(part.p99 for part in parts),
        approximate=any(part.approximate for part in parts),
        estimated=any(part.estimated for part in parts),
    )
