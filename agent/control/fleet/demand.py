"""A model's demand over time, and the number of workers that it keeps busy.

A wrong "add" costs money and a wrong "remove" is an outage. So the number rises at once, falls
only after ten minutes of lower demand, and holds while the demand cannot be seen whole.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from agent.control.fleet.views import WorkerView

TARGET_UTILIZATION = 0.8
MINUTE = 60
PEAK_MINUTES = 10
# It takes some time to notice that workers are missing, so "before" reaches this far back.
_MINUTES_BEFORE = 3
# Missing workers are no longer waited for after this time, if the others have room.
PATIENCE = 3600.0
# Random arrivals are averaged over this time, unless they change by so many standard deviations.
_SMOOTHING_SECONDS = 180.0
_DEVIATIONS = 3.5


class DemandPoint(msgspec.Struct, kw_only=True):
    """A minute of a model's demand. It is stored."""

    # The start of the minute.
    time: int
    # At the end of the minute.
    requests_per_second: float | None = None
    # The highest demand of the minute, divided by the average worker's capacity.
    busy_workers: float | None = None
    # The average worker's capacity in requests per second, as last known.
    worker_capacity: float | None = None
    # The number of workers that serve. While figures are held, it is the earlier number.
    serving: int = 0
    # The number that served at the end of the minute, whether or not figures are held.
    serving_now: int | None = None
    # Since when the model has had fewer workers than it needs and than it had.
    depleted_since: float | None = None
    # Evidence is missing, so the figures are no lower than the last known ones.
    is_held: bool = False


class Observation(NamedTuple):
    arrivals: float | None
    worker_capacity: float | None
    is_upper_bound: bool
    serving: int
    # Workers that have failed or fallen silent, and may still be sent requests that nobody counts.
    down: int
    # The server was unavailable, and some workers have not reported since.
    lacks_news: bool


def workers_needed(busy_workers: float | None, target: float = TARGET_UTILIZATION) -> int | None:
    """At least one, or nothing would ever show new demand."""
    return None if busy_workers is None else max(1, math.ceil(round(busy_workers / target, 3)))


def arrivals_at(workers: Iterable[WorkerView], now: float) -> float | None:
    """Return the requests per second of the last minute, at workers in any state.

    Each worker counts for the part of that minute which it saw. Traffic that moves from one worker
    to another is therefore counted once.
    """
    total = longest = 0.0
    for worker in workers:
        arrivals = worker.digest.arrivals
        if arrivals is None:
            continue
        is_current = arrivals.time == worker.digest.sent and not worker.has_stopped_reporting
        age = max(0.0, now - arrivals.time - (worker.interval if is_current else 0))
        if age < MINUTE:
            counted = max(1.0, min(MINUTE, arrivals.time - arrivals.since))
            total += arrivals.rate * min(counted, MINUTE - age)
            longest = max(longest, counted)
    return total / longest if longest else None


class DemandSeries:
    """The latest minutes of a model. Minutes in which nothing was observed do not count."""

    def __init__(self, points: Iterable[DemandPoint] = ()) -> None:
        self.points = deque(points, PEAK_MINUTES + 1)
        self._rate: float | None = None
        self._time = 0.0
        self._follows_until = 0.0

    @property
    def latest(self) -> DemandPoint:
        return self.points[-1] if self.points else DemandPoint(time=0)

    @property
    def busy_workers(self) -> float | None:
        """The peak of the last ten minutes."""
        return _highest(*(point.busy_workers for point in self.points))

    def observe(self, seen: Observation, now: float) -> None:
        last = self.latest
        before = list(self.points)[-_MINUTES_BEFORE:]
        rate_before = _highest(*(point.requests_per_second for point in before))
        serving_before = max((point.serving for point in before), default=0)
        rate = self._smoothed(seen.arrivals, now)
        capacity = seen.worker_capacity or last.worker_capacity
        busy = _ratio(rate, capacity)
        point = DemandPoint(
            time=max(last.time, int(now // MINUTE * MINUTE)),
            requests_per_second=rate,
            worker_capacity=capacity,
            serving=seen.serving,
            serving_now=seen.serving,
        )
        needed_before = workers_needed(_ratio(rate_before, capacity)) or math.inf
        if seen.serving < min(serving_before, needed_before):
            point.depleted_since = last.depleted_since or now
        if self._is_incomplete(seen, point, busy, now):
            point.is_held = True
            point.requests_per_second = _highest(rate, rate_before)
            busy = _ratio(point.requests_per_second, capacity)
            point.serving = max(seen.serving, serving_before)
        point.busy_workers = self._to_plan_for(seen, busy, is_held=point.is_held)
        if self.points and last.time == point.time:
            point.busy_workers = _highest(point.busy_workers, last.busy_workers)
            self.points[-1] = point
        else:
            self.points.append(point)

    def _is_incomplete(
        self, seen: Observation, point: DemandPoint, busy: float | None, now: float
    ) -> bool:
        """Whether clients may be asking for more than the workers see."""
        if seen.lacks_news or not seen.serving:
            return True
        if point.depleted_since is None:
            return False
        has_room = (workers_needed(busy) or 0) <= seen.serving
        return bool(seen.down) or not has_room or now - point.depleted_since < PATIENCE

    def _to_plan_for(self, seen: Observation, busy: float | None, *, is_held: bool) -> float | None:
        peak = self.busy_workers
        if seen.is_upper_bound and (workers_needed(busy) or 0) <= seen.serving:
            return peak  # a bound can show a shortage, but never that there are enough
        if busy is None or is_held or seen.is_upper_bound or not seen.worker_capacity:
            return _highest(busy, peak)
        with_unseen = busy * (seen.serving + seen.down) / seen.serving
        return max(busy, min(with_unseen, peak or 0.0))

    def _smoothed(self, arrivals: float | None, now: float) -> float | None:
        rate = self._rate
        elapsed = max(0.0, now - self._time)
        if arrivals is not None and rate is not None:
            deviation = math.sqrt(rate / MINUTE)
            if abs(arrivals - rate) > _DEVIATIONS * deviation:
                # A change takes a minute to fill the workers' windows.
                self._follows_until = now + MINUTE
            if now >= self._follows_until:
                arrivals += (rate - arrivals) * math.exp(-elapsed / _SMOOTHING_SECONDS)
        elif arrivals is not None:
            self._follows_until = now + MINUTE
        self._rate = arrivals
        self._time = now
        return arrivals


def _highest(*figures: float | None) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)


def _ratio(rate: float | None, capacity: float | None) -> float | None:
    return None if rate is None or not capacity else rate / capacity
