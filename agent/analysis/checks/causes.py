"""Weighs the checks against one another, to say why a worker has become slower."""

import math
from typing import NamedTuple

from agent.analysis.checks import engine, registry, traffic
from agent.analysis.checks.check import CHANGED, MUCH_CHANGED, Blame, Check, Comparison

# Each check that holds, with its words.
Causes = dict[Check, str]


class Explanation(NamedTuple):
    causes: Causes
    # If not, the slowdown may be a random burst.
    is_sure: bool


def explain(comparison: Comparison) -> Explanation:
    causes = _blaming("work", comparison)
    cost = None if causes else engine.cost_ratio(comparison)
    is_slower = max(cost or 0, comparison.model_ratio or 0) >= MUCH_CHANGED
    causes |= _blaming("load", comparison)
    if is_slower or not causes:
        causes |= _blaming("engine", comparison)
    elif causes.keys() == {traffic.CACHE_MISSES}:
        causes |= _holding([engine.CHANGED_AT_RESTART], comparison)
    is_sure = bool(causes) or is_slower
    if not is_sure and (more := _a_little_more_traffic(comparison)):
        causes[traffic.MORE_TRAFFIC] = more
    limits = _blaming("limit", comparison)
    # If the same work takes longer, more work does not explain that.
    is_explained = any(check.blames == "engine" or not is_slower for check in causes)
    if not is_explained and traffic.KV_CACHE_FULL not in limits:
        causes |= _without_a_cause(comparison)
    return Explanation(causes | limits, is_sure)


def _blaming(blame: Blame, comparison: Comparison) -> Causes:
    return _holding([check for check in registry.CHECKS if check.blames == blame], comparison)


def _holding(checks: list[Check], comparison: Comparison) -> Causes:
    return {check: words for check in checks if (words := check.describe(comparison))}


def _a_little_more_traffic(comparison: Comparison) -> str | None:
    """Describe a small rise in traffic, which is enough to slow an engine near its limit."""
    if more := traffic.higher_rate(comparison, 1.15):
        return more
    # Clients that each wait for their last reply cannot raise the rate of a full engine.
    now, usual, *_ = comparison
    held = engine.open_requests(now)
    before = engine.open_requests(usual)
    if not before or held < max(2 * before, before + 1):
        return None
    has_same_pace = (engine.pace_ratio(comparison) or math.inf) < CHANGED
    has_kept_up = (now.arrival_rate.value or 0) >= 0.85 * (usual.arrival_rate.value or 0)
    if (has_same_pace and has_kept_up) or traffic.higher_rate(comparison, 1.05):
        return f"clients keep {held:.1f} requests open, up from {before:.1f}"
    return None


def _without_a_cause(comparison: Comparison) -> Causes:
    pace = comparison.model_ratio or engine.pace_ratio(comparison)
    if pace is None:
        why = "this engine does not report what its requests ask for, so the cause is unknown"
        return {engine.UNEXPLAINED_SLOWDOWN: why}
    if pace >= CHANGED:
        why = f"the same work takes {pace:.1f} times as long, and the cause is unknown"
        return {engine.ENGINE_SLOWER: why}
    if traffic.QUEUEING.describe(comparison._replace(has_queue=False)):
        return {}
    why = "the traffic and the engine's speed are as usual, so the cause is unknown"
    return {engine.UNEXPLAINED_SLOWDOWN: why}
