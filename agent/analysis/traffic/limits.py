"""Whether recent traffic keeps the operator's limits on latency and errors."""

from collections.abc import Iterator, Sequence

from agent.analysis.traffic.interval import Interval, latest, total
from agent.analysis.traffic.outage import describe_failures
from agent.render.units import duration
from agent.schema.capacity import Slo
from agent.schema.histogram import Histogram

LATENCY_NAMES = {"ttft": "first-token", "e2e": "end-to-end", "tpot": "per-token"}
MIN_REQUESTS = 10
# Fewer than this are outliers, whatever share of the requests they are.
_MIN_MISSES = 3
_HOLD = 1 / 5
# A missed limit clears at once only with this much to spare, so that it does not flap.
_MARGIN = 0.9
_NEARLY_ALL = 0.9
_BEYOND_P95 = 0.05


class _Held:
    """A condition that counts only after it has lasted, both as it comes and as it goes."""

    def __init__(self) -> None:
        self.is_on = False
        self._differs_for = 0.0

    def update(self, is_true: bool, seconds: float, hold: float) -> bool:
        self._differs_for = self._differs_for + seconds if is_true != self.is_on else 0.0
        if self._differs_for >= hold:
            self.is_on = is_true
            self._differs_for = 0.0
        return self.is_on


class LimitWatch:
    def __init__(self, limits: Slo, max_error_ratio: float, window: float) -> None:
        self._limits = limits
        self._max_error_ratio = max_error_ratio
        self._window = window
        self._missed = _Held()
        self._failing = _Held()
        # Why the worker is degraded, if it is.
        self.reason: str | None = None

    @property
    def fails_most_requests(self) -> bool:
        return self._failing.is_on

    def resume(self, reason: str) -> None:
        """The sidecar has restarted while a limit was missed."""
        self._missed.is_on, self.reason = True, reason

    def update(self, intervals: Sequence[Interval], recent: Interval) -> None:
        """`intervals` are those of the window, and `recent` is their total."""
        seconds, hold = intervals[-1].seconds, _HOLD * self._window
        misses = "; ".join(self._misses(recent, 1.0))
        # Just under the limit, it takes a whole window to clear.
        is_near = self._missed.is_on and any(self._misses(recent, _MARGIN))
        is_missed = self._missed.update(bool(misses), seconds, self._window if is_near else hold)
        self.reason = (misses or self.reason) if is_missed else None
        last = total(latest(intervals, hold, MIN_REQUESTS))
        is_failing = last.requests >= MIN_REQUESTS and (last.error_ratio or 0) >= _NEARLY_ALL
        self._failing.update(is_failing, seconds, hold)

    def _misses(self, recent: Interval, scale: float) -> Iterator[str]:
        limits, period = self._limits, f"in the last {duration(round(recent.seconds))}"
        abandoned = recent.abandoned or 0
        has_enough = recent.requests >= MIN_REQUESTS and recent.failures >= _MIN_MISSES
        if has_enough and (recent.error_ratio or 0) > scale * self._max_error_ratio:
            failures = describe_failures(recent.failures, abandoned, recent.requests)
            yield f"{failures} {period}, above the limit of {self._max_error_ratio:.0%}"
        for name in LATENCY_NAMES:
            if (limit := getattr(limits, name)) and (miss := _miss(recent, name, limit, scale)):
                yield f"{miss} {period}, above the limit of {duration(limit)}"


def _miss(recent: Interval, name: str, limit: float, scale: float) -> str | None:
    """An abandoned request never got its token, so it misses every limit."""
    served, abandoned = recent.latency.get(name, Histogram()), recent.abandoned or 0
    requests, misses = served.count + abandoned, served.count_above(scale * limit) + abandoned
    if requests < MIN_REQUESTS or misses < _MIN_MISSES:
        return None
    if served.count and (p95 := served.percentile(95)) > scale * limit:
        about = "about " * (name in recent.approximate)
        return f"{LATENCY_NAMES[name]} p95 was {about}{duration(p95)}"
    if abandoned and misses > _BEYOND_P95 * requests:
        given_up = f"clients gave up on {abandoned:,} of {requests:,} requests"
        return f"{given_up}, which puts the {LATENCY_NAMES[name]} p95"
    return None
