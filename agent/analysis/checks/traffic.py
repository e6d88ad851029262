"""Checks of the clients' traffic: what it asks for, how much arrives, and how much fails."""

import math

from agent.analysis.checks.check import CHANGED, MUCH_CHANGED, Check, Comparison
from agent.analysis.traffic.interval import Interval, Mean
from agent.render.units import duration, number

# In standard errors.
_CERTAINTY = 4.0
_FULL_CACHE = 0.9
_NEARLY_FULL_CACHE = 0.8
_KINDS = {"overloaded": "for lack of capacity", "timeout": "by timing out"}


def _failures(comparison: Comparison) -> str | None:
    now = comparison.now
    usual_ratio = comparison.usual.error_ratio
    ratio = now.error_ratio or 0
    expected = max(0.01, usual_ratio or 0)
    error = math.sqrt(expected * (1 - expected) / max(1, now.requests))
    if now.failures < 5 or ratio < max(0.05, 2 * expected, expected + 5 * error):
        return None
    before = "" if usual_ratio is None else f", up from {usual_ratio:.0%}"
    if 2 * (now.abandoned or 0) > now.failures:
        return f"{ratio:.0%} of the requests have failed{before}, mostly because clients gave up"
    kind = max(now.failed, key=now.failed.__getitem__)
    why = _KINDS.get(kind, f"with errors of the kind {kind}")
    return f"the engine has failed {ratio:.0%} of its requests{before}, mostly {why}"


def _reloads(comparison: Comparison) -> str | None:
    now = comparison.now
    if now.reloads < max(3, 3 * _expected(comparison.usual.reloads, comparison)):
        return None
    return f"the engine has loaded a model {now.reloads} times in {duration(round(now.seconds))}"


def _full_cache(comparison: Comparison) -> str | None:
    now, usual, *_ = comparison
    usage = now.kv_usage.value
    preempted = now.preemptions or 0
    expected = _expected(usual.preemptions or 0, comparison)
    if preempted >= max(3, 2 * expected + 3 * math.sqrt(expected)):
        full = "" if usage is None else f" and is {usage:.0%} used on average"
        return f"the KV cache has run out{full}, so the engine preempted {preempted:,} requests"
    has_filled = (usage or 0) >= _FULL_CACHE > (usual.kv_usage.value or 0)
    if has_filled and (now.waiting.value or 0) >= 1:
        return f"the KV cache is {usage:.0%} full, so requests wait for room in it"
    return None


def _is_short_of_cache(part: Interval) -> bool:
    return bool(part.preemptions) or (part.kv_usage.value or 0) >= _NEARLY_FULL_CACHE


def _expected(usual_count: int, comparison: Comparison) -> float:
    """Return how many of the usual events a period as long as the present one would have."""
    seconds = comparison.usual.seconds
    return usual_count * comparison.now.seconds / seconds if seconds else 0


def _queue(comparison: Comparison) -> str | None:
    # A full cache explains its queue, and more slots would only make it worse.
    if _full_cache(comparison):
        return None
    now, usual, *_ = comparison
    waiting = now.waiting.value
    before = usual.waiting.value
    if waiting is None and (wait := now.mean_latency("queue")):
        waiting = wait * now.requests / now.seconds
        before = (usual.mean_latency("queue") or 0) * usual.requests / max(1e-9, usual.seconds)
    leniency = 0.5 if comparison.has_queue else 1.0
    if waiting is None or waiting < (before or 0) + leniency * ((before or 0) + 0.5):
        return None
    earlier = "" if before is None else f", up from {before:.1f}"
    return f"{waiting:.1f} requests wait in the queue on average{earlier}"


def _longer_prompts(comparison: Comparison) -> str | None:
    grown = _grown(comparison.now.prompt_length, comparison.usual.prompt_length)
    return grown and f"prompts grew from {grown} tokens"


def _longer_replies(comparison: Comparison) -> str | None:
    grown = _grown(comparison.now.output_length, comparison.usual.output_length)
    return grown and f"replies grew from {grown} tokens"


def _cache_misses(comparison: Comparison) -> str | None:
    hits = comparison.now.cache_hit_ratio
    before = comparison.usual.cache_hit_ratio
    if hits is None or not before or _longer_prompts(comparison):
        return None
    is_more_work = 1 - hits >= MUCH_CHANGED * (1 - before)
    if is_more_work and before - hits >= 0.2:
        return f"prefix-cache hits fell from {before:.0%} to {hits:.0%}"
    return None


def _grown(now: Mean, usual: Mean) -> str | None:
    new = now.value
    old = usual.value
    if not (new and old) or new < CHANGED * old:
        return None
    deviation = max(now.deviation, usual.deviation)
    error = math.sqrt(deviation**2 / now.count + usual.deviation**2 / usual.count)
    return f"{round(old):,} to {round(new):,}" if new - old >= _CERTAINTY * error else None


def higher_rate(comparison: Comparison, factor: float = MUCH_CHANGED) -> str | None:
    now, usual, *_ = comparison
    rate = now.arrival_rate.value or 0
    before = usual.arrival_rate.value or 0
    error = usual.arrival_rate.deviation * math.sqrt(1 / now.seconds + 1 / usual.seconds)
    if rate < factor * before or rate - before < _CERTAINTY * error:
        return None
    return f"traffic grew from {number(before)} to {number(rate)} requests a second"


REQUESTS_FAILING = Check(
    "requests_failing",
    "Read the incidents and the engine's log for the errors. If it lacks capacity, send this "
    "worker less traffic.",
    describe=_failures,
    shows_in=lambda part: part.failures,
)
MODEL_RELOADS = Check(
    "model_reloads",
    "Requests alternate between models that do not fit in memory together. Send each model's "
    "requests to workers of its own.",
    describe=_reloads,
    shows_in=lambda part: part.reloads,
)
LONGER_PROMPTS = Check(
    "longer_prompts",
    "Find the client whose prompts grew. If they are meant to be longer, add workers, or send "
    "long prompts to workers of their own.",
    describe=_longer_prompts,
    blames="work",
)
CACHE_MISSES = Check(
    "cache_misses",
    "Check whether prompts now differ near their beginning, and whether the load balancer "
    "still sends related requests to the same worker.",
    describe=_cache_misses,
    blames="work",
)
LONGER_REPLIES = Check(
    "longer_replies",
    "Find the client whose replies grew, and check that it sets max_tokens. If they are meant "
    "to be longer, add workers.",
    describe=_longer_replies,
    blames="work",
    latency="e2e",
)
MORE_TRAFFIC = Check(
    "more_traffic",
    "Add workers, or send this one less traffic.",
    describe=higher_rate,
    blames="load",
)
KV_CACHE_FULL = Check(
    "kv_cache_full",
    "Give the KV cache more memory, or run fewer requests at once.",
    describe=_full_cache,
    shows_in=_is_short_of_cache,
    blames="limit",
)
QUEUEING = Check(
    "queueing",
    "Requests arrive faster than the engine serves them. Add workers, or let it run more "
    "requests at once.",
    describe=_queue,
    blames="limit",
)
