"""Whether latency is worse than its baseline by more than chance would make it."""

import math
from typing import NamedTuple

from agent.analysis.traffic.interval import Interval
from agent.analysis.traffic.limits import LATENCY_NAMES
from agent.render.units import duration
from agent.schema.histogram import Histogram

MIN_BASELINE_REQUESTS = 15
_NAMES = LATENCY_NAMES | {"time_per_token": "per-token", "queue": "queue-time"}
# A smaller rise is scheduling noise, and no client would notice it.
_MIN_RISE = {"tpot": 0.0003, "time_per_token": 0.0003}
_USUAL_MIN_RISE = 0.01
_FACTOR = 1.5
_STILL = 1.3
# Standard errors. Requests that queue together are not independent, so this is generous.
_CERTAINTY = 5.0


class Slowdown(NamedTuple):
    name: str
    # Requests that take longer than this are slow.
    threshold: float
    # The share of requests that must be slow in every part of the period.
    share: float

    def shows_in(self, part: Interval, leniency: float = 1.0) -> bool:
        histogram = part.latency.get(self.name)
        if histogram is None:
            return False
        return histogram.count_above(self.threshold) >= leniency * self.share * histogram.count

    def slowest_stretch(self, intervals: list[Interval]) -> list[Interval]:
        """The run of intervals in which slow requests most outnumber their expected share."""
        best, best_excess = intervals, 0.0
        start, excess = 0, 0.0
        for index, interval in enumerate(intervals):
            if excess <= 0:
                start, excess = index, 0.0
            if histogram := interval.latency.get(self.name):
                excess += histogram.count_above(self.threshold) - self.share * histogram.count
            if excess > best_excess:
                best, best_excess = intervals[start : index + 1], excess
        return best

    def describe(self, now: Interval, usual: Interval, *, is_over: bool) -> str:
        new, old = now.latency[self.name], usual.latency[self.name]
        rank = 95 if new.percentile(95) >= 1.25 * old.percentile(95) else 50
        about = "about " * (self.name in now.approximate)
        verb = "was" if is_over else "is"
        return (
            f"{_NAMES[self.name]} p{rank} {verb} {about}{duration(new.percentile(rank))}, "
            f"up from {duration(old.percentile(rank))}"
        )


def find_slowdowns(now: Interval, usual: Interval) -> list[Slowdown]:
    """In the order in which a client would notice them."""
    found = (
        _slowdown(name, now.latency[name], usual.latency[name])
        for name in _NAMES
        if name in now.latency and name in usual.latency
    )
    return [each for each in found if each]


def still_slower(now: Interval, usual: Interval) -> list[Slowdown]:
    """A weaker test, for a slowdown that has been found already."""
    return [
        Slowdown(name, usual.latency[name].percentile(50), 0.9)
        for name in _NAMES
        if name in now.latency and name in usual.latency
        if now.latency[name].percentile(50) >= _STILL * usual.latency[name].percentile(50) > 0
    ]


def _slowdown(name: str, now: Histogram, usual: Histogram) -> Slowdown | None:
    if usual.count < MIN_BASELINE_REQUESTS:
        return None
    rise = _MIN_RISE.get(name, _USUAL_MIN_RISE)
    # Either a good part of the requests is far beyond the usual tail, or most are slower.
    for rank, share in ((95, 0.25), (50, 0.8)):
        threshold = max(_FACTOR * usual.percentile(rank), usual.percentile(rank) + rise)
        slow = now.count_above(threshold) / now.count
        expected = max(0.02, usual.count_above(threshold) / usual.count)
        error = math.sqrt(expected * (1 - expected) * (1 / now.count + 1 / usual.count))
        if slow >= share and slow - expected >= _CERTAINTY * error:
            return Slowdown(name, threshold, share)
    return None
