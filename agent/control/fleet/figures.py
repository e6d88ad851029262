"""The figures that history keeps for each minute, and how they add up over time and workers."""

import math
from collections.abc import Callable, Sequence

import msgspec

from agent.control.fleet.bounds import bounded
from agent.schema.hardware import engine_gpus
from agent.schema.histogram import Latency
from agent.schema.status import Latencies, LiveStatus, Recent

# These are averaged over time and summed over workers.
_AMOUNTS = (
    "requests_per_second",
    "failures_per_second",
    "preemptions_per_second",
    "prompt_tokens_per_second",
    "output_tokens_per_second",
    "errors_per_minute",
    "running",
    "waiting",
    "gpu_power",
    "gpu_memory_used",
)


class Figures(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """Clients' traffic and the GPUs' load over a period. An unknown figure is left out."""

    requests_per_second: float | None = None
    failures_per_second: float | None = None
    preemptions_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None
    error_ratio: float | None = None
    # Errors of every kind, including clients' own mistakes.
    errors_per_minute: float | None = None
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    cache_hit_ratio: float | None = None
    latency: dict[str, Latency] = {}
    gpu_utilization: float | None = None
    gpu_power: float | None = None
    gpu_memory_used: float | None = None
    # Of the hottest GPU.
    gpu_temperature: float | None = None


class Sample(msgspec.Struct):
    # The start of the period.
    time: float
    figures: Figures


class Series(msgspec.Struct):
    # The length of each sample's period, in seconds.
    step: int
    samples: list[Sample]


def of_traffic(recent: Recent) -> Figures:
    seconds = recent.seconds if recent.seconds > 1e-3 else None
    failed, preemptions = bounded(recent.failed), bounded(recent.preemptions)
    if abandoned := bounded(recent.abandoned):
        failed = (failed or 0) + abandoned
    return Figures(
        requests_per_second=bounded(recent.requests_per_second),
        failures_per_second=failed and seconds and round(failed / seconds, 4),
        preemptions_per_second=preemptions and seconds and round(preemptions / seconds, 4),
        prompt_tokens_per_second=bounded(recent.prompt_tokens_per_second),
        output_tokens_per_second=bounded(recent.output_tokens_per_second),
        error_ratio=bounded(recent.error_ratio),
        mean_prompt_tokens=bounded(recent.mean_prompt_tokens),
        mean_output_tokens=bounded(recent.mean_output_tokens),
        running=bounded(recent.running),
        waiting=bounded(recent.waiting),
        kv_usage=bounded(recent.kv_usage),
        cache_hit_ratio=bounded(recent.cache_hit_ratio),
        latency={
            name: figures
            for name in Latencies.__struct_fields__
            if (figures := of_latency(getattr(recent.latency, name)))
        },
    )


def of_latency(latency: Latency | None) -> Latency | None:
    if latency is None or not 0 < latency.count < 1e15:
        return None
    if not all(0 <= time < 1e9 for time in (latency.mean, latency.p50, latency.p95, latency.p99)):
        return None
    return msgspec.structs.replace(latency, sum=math.nan, p90=math.nan)


def add_gpus(figures: Figures, status: LiveStatus) -> None:
    gpus = engine_gpus(status.gpus)
    if busy := [gpu.utilization for gpu in gpus if gpu.utilization is not None]:
        figures.gpu_utilization = bounded(sum(busy) / len(busy))
    if power := [gpu.power for gpu in gpus if gpu.power is not None]:
        figures.gpu_power = bounded(sum(power))
    if memory := [gpu.memory_used for gpu in gpus if gpu.memory_used is not None]:
        figures.gpu_memory_used = bounded(sum(memory))
    if heat := [gpu.temperature for gpu in gpus if gpu.temperature is not None]:
        figures.gpu_temperature = bounded(max(heat))


def over_time(parts: Sequence[Figures]) -> Figures:
    return _merge(parts, _mean)


def over_workers(parts: Sequence[Figures]) -> Figures:
    return _merge(parts, sum)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _merge(parts: Sequence[Figures], add: Callable[[list[float]], float]) -> Figures:
    def combined(name: str, combine: Callable[[list[float]], float]) -> float | None:
        known = [value for part in parts if (value := getattr(part, name)) is not None]
        return round(combine(known), 6) if known else None

    def weighted(name: str, *by: str) -> float | None:
        total = weights = 0.0
        for part in parts:
            if (value := getattr(part, name)) is not None:
                weight = sum(getattr(part, each) or 0 for each in by)
                total, weights = total + value * weight, weights + weight
        return round(total / weights, 6) if weights else None

    merged = Figures(
        error_ratio=weighted("error_ratio", "requests_per_second", "failures_per_second"),
        mean_prompt_tokens=weighted("mean_prompt_tokens", "requests_per_second"),
        mean_output_tokens=weighted("mean_output_tokens", "requests_per_second"),
        cache_hit_ratio=weighted("cache_hit_ratio", "prompt_tokens_per_second"),
        kv_usage=combined("kv_usage", _mean),
        gpu_utilization=combined("gpu_utilization", _mean),
        gpu_temperature=combined("gpu_temperature", max),
    )
    for name in _AMOUNTS:
        setattr(merged, name, combined(name, add))
    for name in Latencies.__struct_fields__:
        if known := [part.latency[name] for part in parts if name in part.latency]:
            merged.latency[name] = merge_latencies(known)
    return merged


def merge_latencies(parts: Sequence[Latency]) -> Latency:
    """Percentiles cannot be averaged. The highest one is an upper bound for the whole."""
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
