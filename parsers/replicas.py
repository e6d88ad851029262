"""Figures of data-parallel replicas, taken together."""

from collections.abc import Collection

from parsers.events import Load


def total_load(loads: Collection[Load]) -> Load:
    if len(loads) == 1:
        return next(iter(loads))
    running = [load.running for load in loads if load.running is not None]
    queued = [load.waiting for load in loads if load.waiting is not None]
    usages = [load.kv_usage for load in loads if load.kv_usage is not None]
    rates = [rate for load in loads if (rate := load.output_tokens_per_second) is not None]
    return Load(
        running=sum(running) if running else None,
        waiting=sum(queued) if queued else None,
        kv_usage=round(sum(usages) / len(usages), 4) if usages else None,
        output_tokens_per_second=round(sum(rates), 2) if rates else None,
    )
