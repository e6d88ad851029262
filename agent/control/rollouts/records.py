"""The comparison of two groups of workers, as the API returns it."""

from typing import Literal

import msgspec

from agent.render.units import UNKNOWN, duration, listed, number

Verdict = Literal["better", "same", "worse", "unknown"]
MeasureName = Literal["failures", "rejected", "latency", "first_token", "waiting", "capacity"]
_TITLES = {
    "failures": "Failed requests",
    "rejected": "Rejected requests",
    "latency": "Service time",
    "first_token": "Prefill time",
    "waiting": "Time with queueing",
    "capacity": "Capacity, req/s",
}
_SHARES = ("failures", "rejected")


class Measure(msgspec.Struct):
    name: MeasureName
    verdict: Verdict = "unknown"
    # As they were measured, each under its own workload and load.
    baseline: float | None = None
    candidate: float | None = None
    # At the same workload and load. It is a difference of shares for failures and rejected
    # requests, and otherwise relative: 0.3 is 30% more.
    change: float | None = None
    # The range that holds the true change, however often it is read.
    low: float | None = None
    high: float | None = None
    # Why the verdict is unknown, as a sentence.
    note: str | None = None

    @property
    def title(self) -> str:
        return _TITLES[self.name]

    @property
    def cells(self) -> tuple[str, str, str, str]:
        """The two figures, the change and its range, as people read them."""
        figures = (self._figure(self.baseline), self._figure(self.candidate))
        ends = f"{self._change(self.low).removesuffix(' pts')} to {self._change(self.high)}"
        return *figures, self._change(self.change), UNKNOWN if self.low is None else ends

    @property
    def description(self) -> str:
        """Such as "service time +31% (+22% to +40%)"."""
        *_, change, ends = self.cells
        return f"{self.title.partition(',')[0].lower()} {change} ({ends})"

    def _figure(self, value: float | None) -> str:
        if value is not None and self.name in _SHARES:
            return f"{value:.1%}"
        return number(value) if self.name == "capacity" else duration(value)

    def _change(self, value: float | None) -> str:
        if value is None:
            return UNKNOWN
        return f"{100 * value:+.1f} pts" if self.name in _SHARES else f"{value:+.0%}"


class Side(msgspec.Struct):
    """One of the two groups, and the traffic that it was compared on."""

    workers: list[str]
    # The workers that do not serve now.
    not_serving: list[str] = []
    requests: int = 0
    # The arrivals at one worker.
    requests_per_second: float | None = None
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    cache_hit_ratio: float | None = None

    @property
    def facts(self) -> dict[str, str]:
        return {
            "Workers": listed(self.workers, 4),
            "Requests compared": number(self.requests),
            "Requests/s for each worker": number(self.requests_per_second),
            "Mean prompt, in tokens": number(self.mean_prompt_tokens),
            "Mean reply, in tokens": number(self.mean_output_tokens),
        }


class SetupDifference(msgspec.Struct):
    name: str
    # A group's distinct values. It is None if none of its workers has this setting.
    baseline: str | None
    candidate: str | None


class Rollout(msgspec.Struct):
    verdict: Verdict
    # Why, as one or two sentences.
    reason: str
    baseline: Side
    candidate: Side
    measures: list[Measure]
    differences: list[SetupDifference] = []
    # The period in which both groups had traffic. It is None if there was none.
    start: float | None = msgspec.field(default=None, name="from")
    end: float | None = msgspec.field(default=None, name="to")
    notes: list[str] = []
