"""Turns intervals of live traffic into samples: how long requests took beside how many others.

The engine's gauge is read too seldom to say how many others there were. That number is rebuilt
from when requests ended and how long they had run.
"""

import msgspec

from agent.analysis.traffic.interval import Interval, Mean
from agent.schema.capacity import Mix, decode_steps

# A longer gap between two intervals means that some traffic was not seen.
_MAX_GAP = 3.0
# In mean service times: how long to wait for the requests that ran beside a group to end.
_SETTLING = 1.2
# Lengths are averaged over so many seconds around a group.
_SMOOTHING = 15.0
_MAX_GROUPS = 240
# A sample has so many requests and seconds, or else gives up waiting for more.
_SAMPLE_REQUESTS = 4
_SAMPLE_SECONDS = 4.0
_MAX_SAMPLE_SECONDS = 30.0
# The engine is saturated once a long queue has lasted this long.
_SATURATED_AFTER = 10.0
_POINTS_IN_A_GROUP = (0.125, 0.375, 0.625, 0.875)


class Sample(msgspec.Struct, array_like=True):
    # Unix time.
    time: float
    requests: float
    mix: Mix
    # The mean number of other requests that were running beside each of these.
    others: float
    # Mean times without the wait in the queue. `service` is scaled to the reply length of `mix`.
    service: float
    prefill: float | None
    # How many samples in a row share the same moments of load, and so the same chance.
    overlap: float
    is_saturated: bool


class _Group(msgspec.Struct, array_like=True):
    """The requests that ended in one interval."""

    start: float
    end: float
    requests: float
    service: float
    prefill: float | None
    tpot: float | None
    prompts: Mean
    replies: Mean
    cached_share: float
    is_saturated: bool

    def running_seconds(self, start: float, end: float) -> float:
        """Between two moments, if the requests' ends were spread evenly over the interval."""

        def until(moment: float) -> float:
            edges = ((self.start, 1), (self.end, -1))
            return sum(
                sign * (max(0, moment + self.service - edge) ** 2 - max(0, moment - edge) ** 2)
                for edge, sign in edges
            ) / (2 * (self.end - self.start))

        return until(end) - until(start)


class Sampler(msgspec.Struct):
    groups: list[_Group] = []
    # Unix times: since when every interval has been seen, and the end of the last one.
    since: float = 0.0
    now: float = 0.0
    sampled_until: float = 0.0
    queued_for: float = 0.0
    # Whether the latencies come from the engine's metrics, and when those were last read.
    is_scraped: bool = False
    scraped_at: float = 0.0

    def observe(self, interval: Interval, scrape_age: float) -> Sample | None:
        if interval.seconds <= 0:
            return None
        if abs(interval.began - self.now) > _MAX_GAP:
            self.groups = []
            self.queued_for = 0.0
            self.since = self.sampled_until = self.scraped_at = self.now = interval.began
        start, end = self._advance(interval, scrape_age)
        is_queued = (interval.waiting.value or 0) >= 1 + (interval.running.value or 0) / 4
        self.queued_for = self.queued_for + interval.seconds if is_queued else 0.0
        if end > start and (service := service_time(interval)):
            self.groups.append(
                _Group(
                    start,
                    end,
                    interval.latency["e2e"].count,
                    service,
                    interval.prefill_time.value,
                    interval.mean_latency("tpot"),
                    interval.prompt_length,
                    interval.output_length,
                    interval.cache_hit_ratio or 0.0,
                    self.queued_for >= _SATURATED_AFTER,
                )
            )
        longest = max((each.service for each in self.groups[-8:]), default=0.0)
        oldest = self.sampled_until - 2 * longest - _SMOOTHING
        self.groups = [each for each in self.groups[-_MAX_GROUPS:] if each.end > oldest]
        return self._take(end - _SETTLING * longest)

    def _advance(self, interval: Interval, scrape_age: float) -> tuple[float, float]:
        """When the interval's requests ended. Scraped ones did so between two scrapes."""
        if "e2e" in interval.latency:
            self.is_scraped = "e2e" in interval.approximate
        logged = (self.now, self.now + interval.seconds)
        scraped = (self.scraped_at, max(self.scraped_at, logged[1] - scrape_age))
        self.now = logged[1]
        self.scraped_at = scraped[1]
        return scraped if self.is_scraped else logged

    def _take(self, settled: float) -> Sample | None:
        # A request that began before `since` ran beside some that were never seen.
        ready = [
            each
            for each in self.groups
            if self.sampled_until < each.end <= settled and each.end - each.service >= self.since
        ]
        requests = sum(each.requests for each in ready)
        seconds = settled - ready[0].start if ready else 0.0
        is_enough = requests >= _SAMPLE_REQUESTS and seconds >= _SAMPLE_SECONDS
        if not (is_enough or seconds >= _MAX_SAMPLE_SECONDS):
            return None
        self.sampled_until = ready[-1].end
        if (mix := self._mix_around(ready)) is None:
            return None

        def mean(values: list[float]) -> float:
            total = sum(value * each.requests for value, each in zip(values, ready, strict=True))
            return float(f"{total / requests:.5g}")

        service = mean([_scaled_service(each, mix) for each in ready])
        prefills = [each.prefill for each in ready if each.prefill is not None]
        return Sample(
            time=round(ready[-1].end),
            requests=requests,
            mix=mix,
            others=mean([self._others_beside(each) for each in ready]),
            service=service,
            prefill=mean(prefills) if len(prefills) == len(ready) else None,
            overlap=round(1 + service / (ready[-1].end - ready[0].start), 2),
            is_saturated=all(each.is_saturated for each in ready),
        )

    def _mix_around(self, ready: list[_Group]) -> Mix | None:
        start, end = ready[0].start - _SMOOTHING / 2, ready[-1].end + _SMOOTHING / 2
        near = [each for each in self.groups if start < each.end and each.start < end]
        prompt = sum((each.prompts for each in near), Mean()).value
        reply = sum((each.replies for each in near), Mean()).value
        if not (prompt and reply):
            return None
        requests = sum(each.requests for each in near)
        cached = sum(each.cached_share * each.requests for each in near) / requests
        return Mix(round(prompt, 1), round(reply, 1), round(cached * prompt, 1))

    def _others_beside(self, group: _Group) -> float:
        seconds = 0.0
        for point in _POINTS_IN_A_GROUP:
            end = group.start + point * (group.end - group.start)
            start = end - group.service
            seconds += sum(
                (each.requests - (each is group)) * each.running_seconds(start, end)
                for each in self.groups
                if each.end > start and each.start - each.service < end
            )
        return max(0.0, seconds / len(_POINTS_IN_A_GROUP) / group.service)


def service_time(interval: Interval) -> float | None:
    """The mean time of the requests that ended, without their waits before the engine's timers."""
    e2e, queue = interval.mean_latency("e2e"), interval.mean_latency("queue")
    if e2e is None or (queue is None and (interval.waiting.value or 0) >= 0.5):
        return None
    return service if (service := e2e - (queue or 0) - (interval.delay.value or 0)) > 0 else None


def _scaled_service(group: _Group, mix: Mix) -> float:
    """A few long replies take longer and raise the load, which would pass for a slope."""
    if group.prefill is not None and group.tpot:
        return group.prefill + group.tpot * decode_steps(mix)
    return group.service * mix.output_tokens / (group.replies.value or mix.output_tokens)
