"""Runs the checks on one period of traffic."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from agent.analysis.checks import registry, traffic
from agent.analysis.checks.causes import explain
from agent.analysis.checks.check import Check, Comparison
from agent.analysis.checks.slowdown import Slowdown, find_slowdowns, still_slower
from agent.analysis.traffic.interval import Interval, latest, total

MIN_REQUESTS = 12
# In windows: the period that is compared, how long a finding must last before it is shown, and
# how long it must be absent before it ends.
PERIOD = 0.6
HOLD = 0.1
CLEAR = 0.3
_PARTS = 3
# By the performance model, how many times as long the same work takes in the first period.
ModelRatio = Callable[[Interval, Interval], float | None]


class Seen(NamedTuple):
    words: str
    began: float
    # If not, it may be a random burst, and must last longer before it is shown.
    is_sure: bool = True
    # When the latest requests stopped showing it.
    ended: float | None = None


class Diagnosis:
    """What the checks find in a period. One that is `tracked` already stays on weaker evidence."""

    def __init__(
        self,
        intervals: list[Interval],
        comparison: Comparison,
        tracked: Collection[Check],
        window: float,
    ) -> None:
        self._intervals = intervals
        self._comparison = comparison
        self._tracked = tracked
        self._window = window
        self._parts = _split(intervals)
        self._newest = total(latest(intervals, CLEAR * window, 2))
        self.found: dict[Check, Seen] = {}
        # When a slowdown began that may not have lasted long enough to be a finding.
        self.slowdown_began = math.inf

    def find_symptoms(self) -> None:
        """Run the checks that are findings by themselves."""
        for check in registry.CHECKS:
            if check.shows_in is None or not (words := check.describe(self._comparison)):
                continue
            parts = [self._newest] if check in self._tracked else self._parts
            if all(map(check.shows_in, parts)):
                self.found[check] = Seen(words, self._first(check.shows_in))

    def find_causes(self, model_ratio: ModelRatio, *, has_findings: bool) -> None:
        """Look for a slowdown, and for its causes."""
        now, usual, *_ = self._comparison
        needed = MIN_REQUESTS / 2 if self._tracked else MIN_REQUESTS
        # Much of the time that a model load costs is in the latency of the request that caused it.
        if now.requests < needed or traffic.MODEL_RELOADS in self.found:
            return
        # A short baseline has seen only the requests that were quick to end.
        has_baseline = usual.seconds >= max(self._window / 3, 5 * (usual.mean_latency("e2e") or 0))
        slowdowns = find_slowdowns(now, usual) if has_baseline else []
        lasting = [slowdown for slowdown in slowdowns if self._has_lasted(slowdown)]
        ongoing = [slowdown for slowdown in slowdowns if slowdown.shows_in(self._newest, 0.6)]
        starts = (self._first(slowdown.shows_in) for slowdown in ongoing)
        self.slowdown_began = min(starts, default=math.inf)
        shown = lasting or ongoing
        if has_findings and not shown:
            shown = [weak for weak in still_slower(now, usual) if weak.shows_in(self._newest, 0.7)]
        if not shown:
            return
        causes, is_sure = explain(self._comparison._replace(model_ratio=model_ratio(now, usual)))
        for check, why in causes.items():
            goes_on = check in self._tracked and (ongoing or is_sure)
            if (lasting or goes_on) and check not in self.found:
                plainest = next((one for one in shown if one.name == check.latency), shown[0])
                seen = self._describe(check, plainest, why, model_ratio)
                self.found[check] = seen._replace(is_sure=is_sure)

    def _has_lasted(self, slowdown: Slowdown) -> bool:
        is_whole = self._comparison.now.seconds >= PERIOD * self._window / 2
        return is_whole and all(map(slowdown.shows_in, self._parts))

    def _describe(self, check: Check, slowdown: Slowdown, why: str, ratio: ModelRatio) -> Seen:
        """Describe the slow part of the period, whose figures the rest would water down."""
        slow = slowdown.slowest_stretch(self._intervals)
        if total(slow).requests < MIN_REQUESTS / 2:
            slow = self._intervals
        during = total(slow)
        usual = self._comparison.usual
        causes, _ = explain(self._comparison._replace(now=during, model_ratio=ratio(during, usual)))
        after = total(interval for interval in self._intervals if interval.began > slow[-1].began)
        has_enough = after.requests >= MIN_REQUESTS / 2 and after.seconds >= HOLD * self._window / 2
        is_over = has_enough and not slowdown.shows_in(after, leniency=0.3)
        words = f"{slowdown.describe(during, usual, is_over=is_over)}: {causes.get(check, why)}"
        return Seen(words, slow[0].began, ended=after.began if is_over else None)

    def _first(self, shows_in: Callable[[Interval], object]) -> float:
        return next(filter(shows_in, self._intervals), self._intervals[0]).began


def _split(intervals: Sequence[Interval]) -> list[Interval]:
    """Add the intervals up into parts with about as many requests each."""
    weights = [interval.requests for interval in intervals]
    if sum(weights) < _PARTS:
        weights = [1] * len(intervals)
    parts: list[list[Interval]] = [[] for _ in range(_PARTS)]
    whole = sum(weights)
    passed = 0
    for interval, weight in zip(intervals, weights, strict=True):
        parts[min(_PARTS - 1, int(_PARTS * (passed + weight / 2) / whole))].append(interval)
        passed += weight
    return [total(part) for part in parts]
