"""The latest window of clients' traffic, with the verdicts on it."""

from collections import deque

from agent.analysis.checks.baseline import Baseline
from agent.analysis.checks.findings import FindingContext, FindingWatch
from agent.analysis.traffic.interval import Interval, latest, total
from agent.analysis.traffic.limits import LimitWatch
from agent.analysis.traffic.outage import MOST, NEARLY_ALL, OutageWatch
from agent.reading.outcomes import Outcomes
from agent.schema.capacity import Slo
from agent.schema.histogram import Latency
from agent.schema.status import Latencies, Recent

_INTERVALS = 60
_MINUTE = 60.0


class RecentTraffic:
    def __init__(
        self, window: float, limits: Slo, max_error_ratio: float, baseline: Baseline
    ) -> None:
        self.interval_seconds = max(1.0, window / _INTERVALS)
        self._window = window
        self._limits = limits
        self._max_error_ratio = max_error_ratio
        self.watch = FindingWatch(baseline, window)
        self.end_run()

    def end_run(self) -> None:
        """The figures are of one start, so that a restart's effect shows at once."""
        self.watch.end_run()
        self.limits = LimitWatch(self._limits, self._max_error_ratio, self._window)
        self._outage = OutageWatch(NEARLY_ALL, self._max_error_ratio)
        self._overload = OutageWatch(MOST, self._max_error_ratio)
        self._intervals = deque[Interval]()
        self.total = Interval()
        self.recent: Recent | None = None
        self.last_minute: Recent | None = None

    @property
    def degradation(self) -> str | None:
        return self.limits.reason or self._outage.reason or self._overload.reason

    @property
    def fails_most_requests(self) -> bool:
        return self.limits.fails_most_requests or self._outage.reason is not None

    def add_outcomes(self, gain: Outcomes, now: float) -> None:
        """Takes them at every turn, well before their interval ends."""
        self._outage.add(gain, now)
        self._overload.add(gain, now)

    def add(self, interval: Interval, context: FindingContext) -> None:
        self._intervals = deque(latest((*self._intervals, interval), self._window))
        self.total = total(self._intervals)
        self.recent = summarise(self.total)
        self.last_minute = summarise(total(latest(self._intervals, _MINUTE)))
        self.limits.update(self._intervals, self.total)
        self.watch.update(interval, context)


def summarise(traffic: Interval) -> Recent:
    def rate(count: int | None) -> float | None:
        return None if count is None else _rounded(count / traffic.seconds)

    def latency(name: str) -> Latency | None:
        return traffic.latency[name].summary(approximate=name in traffic.approximate)

    is_counted = traffic.finished is not None
    successes = traffic.successes if is_counted or traffic.embeddings else None
    failed = traffic.failures - (traffic.abandoned or 0)
    return Recent(
        seconds=round(traffic.seconds, 1),
        requests_per_second=rate(successes),
        prompt_tokens_per_second=rate(traffic.prompt_tokens),
        output_tokens_per_second=rate(traffic.output_tokens),
        error_ratio=_rounded(traffic.error_ratio),
        latency=Latencies(**{name: latency(name) for name in traffic.latency}),
        arrivals_per_second=rate(traffic.arrivals) if is_counted else None,
        finished=successes,
        failed=failed if is_counted or failed else None,
        abandoned=traffic.abandoned,
        preemptions=traffic.preemptions,
        mean_prompt_tokens=_rounded(traffic.prompt_length.value),
        mean_output_tokens=_rounded(traffic.output_length.value),
        running=_rounded(traffic.running.value),
        waiting=_rounded(traffic.waiting.value),
        kv_usage=_rounded(traffic.kv_usage.value),
        cache_hit_ratio=_rounded(traffic.cache_hit_ratio),
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
