"""Why a worker is slower or failing, from how its traffic and its machine differ from usual."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent.analysis.traffic.interval import Interval, Mean
from agent.render.units import duration, number

# The most important first. The hints are the [remedies] of the same names in the rule files.
FINDING_IDS = (
    "requests_failing",
    "changed_at_restart",
    "gpu_throttled",
    "cpu_contention",
    "engine_slower",
    "model_reloads",
    "longer_prompts",
    "cache_misses",
    "longer_replies",
    "more_traffic",
    "kv_cache_full",
    "queueing",
    "unexplained_slowdown",
)
# These explain a slower engine without any change in its traffic.
_ENGINE_CAUSES = ("changed_at_restart", "gpu_throttled", "cpu_contention")
_CHANGED, _MUCH_CHANGED = 1.3, 1.5
_CERTAINTY = 4.0
_FULL = 0.9
_KINDS = {"overloaded": "for lack of capacity", "timeout": "by timing out"}


class Comparison(NamedTuple):
    now: Interval
    usual: Interval
    # How the engine's set-up differs from that of `usual`.
    changes: Sequence[str] = ()
    gpu_slowdown: str | None = None
    # By the performance model, how many times as long the same work takes.
    model_ratio: float | None = None
    # A queue is already a finding. It stays one at half the length, so that it does not flap.
    has_queue: bool = False


def failures(now: Interval, usual: Interval) -> str | None:
    ratio, expected = now.error_ratio or 0, max(0.01, usual.error_ratio or 0)
    error = math.sqrt(expected * (1 - expected) / max(1, now.requests))
    if now.failures < 5 or ratio < max(0.05, 2 * expected, expected + 5 * error):
        return None
    before = f", up from {usual.error_ratio:.0%}" if usual.error_ratio is not None else ""
    if 2 * (now.abandoned or 0) > now.failures:
        return f"{ratio:.0%} of the requests have failed{before}, mostly because clients gave up"
    kind = max(now.failed, key=now.failed.__getitem__)
    why = _KINDS.get(kind, f"with errors of the kind {kind}")
    return f"the engine has failed {ratio:.0%} of its requests{before}, mostly {why}"


def reloads(now: Interval, usual: Interval) -> str | None:
    expected = usual.reloads * now.seconds / usual.seconds if usual.seconds else 0
    if now.reloads < max(3, 3 * expected):
        return None
    return f"the engine has loaded a model {now.reloads} times in {duration(round(now.seconds))}"


def full_cache(now: Interval, usual: Interval) -> str | None:
    usage, waiting, count = now.kv_usage.value, now.waiting.value or 0, now.preemptions or 0
    expected = (usual.preemptions or 0) * now.seconds / usual.seconds if usual.seconds else 0
    full = "" if usage is None else f" and is {usage:.0%} used on average"
    if count >= max(3, 2 * expected + 3 * math.sqrt(expected)):
        return f"the KV cache has run out{full}, so the engine preempted {count:,} requests"
    if (usage or 0) >= _FULL > (usual.kv_usage.value or 0) and waiting >= 1:
        return f"the KV cache is {usage:.0%} full, so requests wait for room in it"
    return None


def queue(now: Interval, usual: Interval, leniency: float = 1.0) -> str | None:
    waiting, before = now.waiting.value, usual.waiting.value
    if waiting is None and (wait := now.mean_latency("queue")):
        waiting = wait * now.requests / now.seconds
        before = (usual.mean_latency("queue") or 0) * usual.requests / max(1e-9, usual.seconds)
    if waiting is None or waiting < (before or 0) + leniency * ((before or 0) + 0.5):
        return None
    earlier = "" if before is None else f", up from {before:.1f}"
    return f"{waiting:.1f} requests wait in the queue on average{earlier}"


def explain(comparison: Comparison) -> tuple[dict[str, str], bool]:
    """A slowdown's causes by their finding's id, and whether it is surely more than a burst."""
    now, usual = comparison.now, comparison.usual
    found = dict(_traffic_mix(comparison))
    has_same_work = not found
    cost = _cost_ratio(now, usual) if has_same_work else None
    is_slower = max(cost or 0, comparison.model_ratio or 0) >= _MUCH_CHANGED
    if more := _higher_rate(now, usual, _MUCH_CHANGED):
        found["more_traffic"] = more
    if is_slower or not found:
        found |= _engine_causes(comparison)
    elif comparison.changes and found.keys() == {"cache_misses"}:
        found["changed_at_restart"] = _restart(comparison)
    is_sure = bool(found) or is_slower
    if not is_sure and (more := _a_little_more_traffic(now, usual)):
        found["more_traffic"] = more
    # A full cache explains its queue, and more slots would only make it worse.
    cache = full_cache(now, usual)
    waiting = None if cache else queue(now, usual, 0.5 if comparison.has_queue else 1.0)
    limited = {"kv_cache_full": cache, "queueing": waiting}
    is_explained = found.keys() & _ENGINE_CAUSES or (found and not is_slower)
    if not (is_explained or limited["kv_cache_full"]):
        found |= _without_a_cause(comparison, is_slower or not found)
    return found | {name: text for name, text in limited.items() if text}, is_sure


def _traffic_mix(comparison: Comparison) -> Iterator[tuple[str, str]]:
    now, usual = comparison.now, comparison.usual
    if grown := _grown(now.prompt_length, usual.prompt_length):
        yield "longer_prompts", f"prompts grew from {grown} tokens"
    elif (hits := now.cache_hit_ratio) is not None and (before := usual.cache_hit_ratio):
        is_more_work = 1 - hits >= _MUCH_CHANGED * (1 - before)
        if before - hits >= 0.2 and is_more_work:
            yield "cache_misses", f"prefix-cache hits fell from {before:.0%} to {hits:.0%}"
    if grown := _grown(now.output_length, usual.output_length):
        yield "longer_replies", f"replies grew from {grown} tokens"


def _grown(now: Mean, usual: Mean) -> str | None:
    new, old = now.value, usual.value
    if not (new and old) or new < _CHANGED * old:
        return None
    deviation = max(now.deviation, usual.deviation)
    error = math.sqrt(deviation**2 / now.count + usual.deviation**2 / usual.count)
    return f"{round(old):,} to {round(new):,}" if new - old >= _CERTAINTY * error else None


def _higher_rate(now: Interval, usual: Interval, factor: float) -> str | None:
    rate, before = now.arrival_rate.value or 0, usual.arrival_rate.value or 0
    error = usual.arrival_rate.deviation * math.sqrt(1 / now.seconds + 1 / usual.seconds)
    if rate < factor * before or rate - before < _CERTAINTY * error:
        return None
    return f"traffic grew from {number(before)} to {number(rate)} requests a second"


def _a_little_more_traffic(now: Interval, usual: Interval) -> str | None:
    """Near its limit, a small rise is enough to slow an engine down."""
    if more := _higher_rate(now, usual, 1.15):
        return more
    # Clients that each wait for their last reply cannot raise the rate of a full engine.
    held, held_before = _open_requests(now), _open_requests(usual)
    has_same_pace = (_pace_ratio(now, usual) or math.inf) < _CHANGED
    is_more = held_before and held >= max(2 * held_before, held_before + 1)
    has_kept_up = (now.arrival_rate.value or 0) >= 0.85 * (usual.arrival_rate.value or 0)
    if is_more and ((has_same_pace and has_kept_up) or _higher_rate(now, usual, 1.05)):
        return f"clients keep {held:.1f} requests open, up from {held_before:.1f}"
    return None


def _open_requests(traffic: Interval) -> float:
    if traffic.running.value is not None:
        return traffic.running.value + (traffic.waiting.value or 0)
    return (traffic.mean_latency("e2e") or 0) * traffic.requests / traffic.seconds


def _pace_ratio(now: Interval, usual: Interval) -> float | None:
    """How many times as long the engine takes for a token, apart from the wait in its queue."""
    ratios = [
        new / old
        for name in ("tpot", "time_per_token")
        if (new := now.mean_latency(name)) and (old := usual.mean_latency(name))
    ]
    # A prefill of a few milliseconds is mostly overhead, which says little.
    new, old = now.prefill_time.value, usual.prefill_time.value
    if new and old and (new - old > 0.01 or not ratios):
        longer = (now.prompt_length.value or 1) / (usual.prompt_length.value or 1)
        ratios.append(new / old / max(1.0, longer))
    return max(ratios, default=None)


def _cost_ratio(now: Interval, usual: Interval) -> float | None:
    """The pace, less all that a larger batch could explain even if batching saved nothing."""
    pace = _pace_ratio(now, usual)
    return pace and pace / max(1.0, _batch_size(now) / _batch_size(usual))


def _batch_size(traffic: Interval) -> float:
    if traffic.busy.sum:
        return max(1.0, traffic.running.sum / traffic.busy.sum)
    return max(1.0, _open_requests(traffic))


def _engine_causes(comparison: Comparison) -> dict[str, str]:
    now, usual, found = comparison.now, comparison.usual, {}
    if comparison.changes:
        found["changed_at_restart"] = _restart(comparison)
    limit, limit_before = now.gpu_power_limit.value, usual.gpu_power_limit.value
    if (now.gpu_throttled.value or 0) - (usual.gpu_throttled.value or 0) >= 0.4:
        found["gpu_throttled"] = f"a GPU is slowed by {comparison.gpu_slowdown or 'throttling'}"
    elif limit and limit_before and limit < _FULL * limit_before:
        found["gpu_throttled"] = (
            f"a GPU's power limit fell from {limit_before:.0f} to {limit:.0f} W"
        )
    wait, before = now.cpu_wait.value or 0, usual.cpu_wait.value or 0
    # Waiting must account for a good part of the slowdown, or it is a side effect.
    explained = (1 - before) / max(0.01, 1 - wait)
    if wait - before >= 0.2 and explained >= math.sqrt(_cost_ratio(now, usual) or 1):
        found["cpu_contention"] = (
            f"the engine's threads wait for a CPU {wait:.0%} of the time, up from {before:.0%}"
        )
    return found


def _restart(comparison: Comparison) -> str:
    return f"the engine restarted with another set-up ({'; '.join(comparison.changes[:6])})"


def _without_a_cause(comparison: Comparison, is_the_engine: bool) -> dict[str, str]:
    now, usual = comparison.now, comparison.usual
    pace = comparison.model_ratio or _pace_ratio(now, usual)
    if pace is None:
        why = "this engine does not report what its requests ask for, so the cause is unknown"
        return {"unexplained_slowdown": why}
    if is_the_engine and pace >= _CHANGED:
        why = f"the same work takes {pace:.1f} times as long, and the cause is unknown"
        return {"engine_slower": why}
    why = "the traffic and the engine's speed are as usual, so the cause is unknown"
    return {} if queue(now, usual) else {"unexplained_slowdown": why}
