"""Checks of the engine and its machine, which explain a slowdown without a change in traffic."""

import math

from agent.analysis.checks.check import Check, Comparison
from agent.analysis.traffic.interval import Interval

_LOWERED_POWER = 0.9


def open_requests(traffic: Interval) -> float:
    if traffic.running.value is not None:
        return traffic.running.value + (traffic.waiting.value or 0)
    return (traffic.mean_latency("e2e") or 0) * traffic.requests / traffic.seconds


def pace_ratio(comparison: Comparison) -> float | None:
    """Return how many times as long a token takes, apart from the wait in the queue."""
    now, usual, *_ = comparison
    ratios = [
        new / old
        for name in ("tpot", "time_per_token")
        if (new := now.mean_latency(name)) and (old := usual.mean_latency(name))
    ]
    # A prefill of a few milliseconds is mostly overhead, which says little.
    new = now.prefill_time.value
    old = usual.prefill_time.value
    if new and old and (new - old > 0.01 or not ratios):
        longer = (now.prompt_length.value or 1) / (usual.prompt_length.value or 1)
        ratios.append(new / old / max(1.0, longer))
    return max(ratios, default=None)


def cost_ratio(comparison: Comparison) -> float | None:
    """Return the pace, less all that a larger batch could explain if batching saved nothing."""
    pace = pace_ratio(comparison)
    return pace and pace / max(1.0, _batch_size(comparison.now) / _batch_size(comparison.usual))


def _batch_size(traffic: Interval) -> float:
    if traffic.busy.sum:
        return max(1.0, traffic.running.sum / traffic.busy.sum)
    return max(1.0, open_requests(traffic))


def _restart(comparison: Comparison) -> str | None:
    changes = "; ".join(comparison.changes[:6])
    return f"the engine restarted with another set-up ({changes})" if changes else None


def _throttling(comparison: Comparison) -> str | None:
    now, usual, *_ = comparison
    if (now.gpu_throttled.value or 0) - (usual.gpu_throttled.value or 0) >= 0.4:
        return f"a GPU is slowed by {comparison.gpu_slowdown or 'throttling'}"
    limit = now.gpu_power_limit.value
    before = usual.gpu_power_limit.value
    if limit and before and limit < _LOWERED_POWER * before:
        return f"a GPU's power limit fell from {before:.0f} to {limit:.0f} W"
    return None


def _cpu_wait(comparison: Comparison) -> str | None:
    wait = comparison.now.cpu_wait.value or 0
    before = comparison.usual.cpu_wait.value or 0
    # Waiting must account for a good part of the slowdown, or it is a side effect.
    explained = (1 - before) / max(0.01, 1 - wait)
    if wait - before >= 0.2 and explained >= math.sqrt(cost_ratio(comparison) or 1):
        return f"the engine's threads wait for a CPU {wait:.0%} of the time, up from {before:.0%}"
    return None


CHANGED_AT_RESTART = Check(
    "changed_at_restart",
    "Restore the earlier settings, or change them one at a time to find the one that costs "
    "the speed.",
    describe=_restart,
    blames="engine",
)
GPU_THROTTLED = Check(
    "gpu_throttled",
    "Check the GPU's cooling, power limit and clocks with nvidia-smi -q -d PERFORMANCE,POWER, "
    "or on AMD with amd-smi metric.",
    describe=_throttling,
    blames="engine",
)
CPU_CONTENTION = Check(
    "cpu_contention",
    "Other processes or a CPU quota are taking the engine's CPU time. Look for them with top, "
    "and check the container's CPU limit.",
    describe=_cpu_wait,
    blames="engine",
    latency="e2e",
)
# These two are what is left when no other check explains a slowdown.
ENGINE_SLOWER = Check(
    "engine_slower",
    "Check whether other processes use the GPU, the CPU or the memory, and compare this "
    "worker with its twins. A restart may help.",
    latency="e2e",
)
UNEXPLAINED_SLOWDOWN = Check(
    "unexplained_slowdown",
    "Check whether clients have changed their requests, and whether other processes use the "
    "GPU or the CPU.",
)
