"""Notices within seconds that most requests fail, which a window of minutes cannot."""

from collections import deque
from typing import NamedTuple

from agent.reading.outcomes import ABANDONED, Outcomes
from agent.render.units import duration

_MEMORY = 60.0


class Rule(NamedTuple):
    """The latest requests are judged together when there are so many, over so many seconds."""

    requests: int
    seconds: float
    # The share that must fail for it to begin, and for it to go on.
    begins: float
    lasts: float


NEARLY_ALL = Rule(8, 5.0, 0.85, 0.5)
MOST = Rule(20, 15.0, 0.5, 0.25)


class _Moment(NamedTuple):
    time: float
    successes: int
    failures: int
    abandoned: int


class OutageWatch:
    def __init__(self, rule: Rule, error_ratio: float) -> None:
        self._rule = rule
        self._limit = error_ratio
        self._moments = deque[_Moment]()
        self.reason: str | None = None

    def add(self, gain: Outcomes, now: float) -> None:
        moments, rule = self._moments, self._rule
        if gain.successes or gain.failures:
            moments.append(_Moment(now, gain.successes, gain.failures, gain[ABANDONED]))
        while moments and moments[0].time < now - _MEMORY:
            moments.popleft()
        latest = self._latest()
        failures = sum(each.failures for each in latest)
        requests = failures + max(0, sum(each.successes for each in latest))
        share = failures / requests if requests > 0 else 0.0
        if self.reason:
            is_failing = share >= rule.lasts
        else:
            # One failed batch is no outage, however many requests it held.
            failing = [each.time for each in latest if each.failures > 0]
            has_lasted = bool(failing) and failing[0] - failing[-1] >= rule.seconds
            is_failing = has_lasted and requests >= rule.requests and share >= rule.begins
        self.reason = None
        if is_failing and share > self._limit:
            abandoned = sum(each.abandoned for each in latest)
            period = duration(max(1, round(latest[0].time - latest[-1].time)))
            self.reason = f"{describe_failures(failures, abandoned, requests)} within {period}"

    def _latest(self) -> list[_Moment]:
        """The newest first."""
        taken: list[_Moment] = []
        requests = 0
        for moment in reversed(self._moments):
            taken.append(moment)
            requests += moment.successes + moment.failures
            # A little longer than the failures must last, since a success may be at either end.
            is_long = taken[0].time - moment.time >= 1.2 * self._rule.seconds
            if requests >= self._rule.requests and is_long:
                break
        return taken


def describe_failures(failures: int, abandoned: int, requests: int) -> str:
    if not abandoned:
        return f"the engine failed {failures:,} of {requests:,} requests"
    if abandoned >= failures:
        return f"clients gave up on {failures:,} of {requests:,} requests"
    return f"{failures:,} of {requests:,} requests failed or were given up"
