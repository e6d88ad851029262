"""Chooses which loads to try: doubles from one request at a time, then bisects."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from agent.loadtest.generator.results import BenchRun
from agent.loadtest.generator.statistics import CPU_BOUND
from agent.schema.capacity import LimitedBy, Slo

# A doubling that adds less than this only lengthens the queue.
_WORTHWHILE_GAIN = 0.10
_STEEP_GAIN = 0.6
# The knee is the least load that gives this share of the best throughput.
_KNEE = 0.95
_RESOLUTION = 0.10
# Past the knee a limit is sought only if latency rises so, and two doublings would reach it.
_RISING = 1.2
_WITHIN_REACH = 4


class Trial(NamedTuple):
    concurrency: int
    run: BenchRun
    # errors, ttft or tpot; None if the load was held.
    missed: LimitedBy | None

    @property
    def throughput(self) -> float:
        return self.run.throughput or 0.0


class Search:
    """`best` and `limited_by` are the answer so far, should the budget end the search."""

    def __init__(
        self,
        measure: Callable[[int], Awaitable[Trial]],
        limits: Slo,
        cap: int,
        cap_name: LimitedBy,
    ) -> None:
        self._measure = measure
        self._limits = limits
        self._cap = cap
        self._cap_name = cap_name
        self.best: Trial | None = None
        self.limited_by: LimitedBy = "budget"
        self._held: list[Trial] = []

    async def run(self) -> None:
        trial = await self._measure(1)
        while trial.missed is None:
            self._held.append(trial)
            is_flat = self.best is not None and not _gains(self.best, trial)
            if is_flat and not self._nears_a_limit():
                is_ours = (trial.run.client_cpu or 0) > CPU_BOUND
                return await self._find_knee("client" if is_ours else "throughput")
            self.best = trial
            if trial.concurrency == self._cap:
                if any(self._limits) or not self._may_be_past_the_knee():
                    self.limited_by = self._cap_name
                    return None
                return await self._find_knee(self._cap_name)
            trial = await self._measure(min(2 * trial.concurrency, self._cap))
        return await self._find_highest_held(trial)

    @property
    def is_far_from_the_knee(self) -> bool:
        """Whether it is still doubling, and the last doubling gained nearly as much as one can."""
        if len(self._held) < 2 or self.limited_by != "budget" or any(self._limits):
            return False
        lower, top = self._held[-2:]
        return top.throughput > (1 + _STEEP_GAIN) * lower.throughput

    async def _find_highest_held(self, too_much: Trial) -> None:
        self.limited_by = too_much.missed or self.limited_by
        while self.best and (middle := _between(self.best.concurrency, too_much.concurrency)):
            trial = await self._measure(middle)
            if trial.missed:
                too_much, self.limited_by = trial, trial.missed
            else:
                self.best = trial

    async def _find_knee(self, limited_by: LimitedBy) -> None:
        enough = _KNEE * max(trial.throughput for trial in self._held)
        self.best = next(trial for trial in self._held if trial.throughput >= enough)
        self.limited_by = limited_by
        tried = (trial.concurrency for trial in self._held)
        too_little = max((each for each in tried if each < self.best.concurrency), default=0)
        while middle := _between(too_little, self.best.concurrency):
            trial = await self._measure(middle)
            if trial.missed is None and trial.throughput >= enough:
                self.best = trial
            else:
                too_little = middle
        if limited_by != self._cap_name or self.best.concurrency == self._cap:
            return
        # On a curve that still rises, a smaller load also gives nearly the cap's throughput.
        if _gains(self.best, top := self._held[-1]):
            self.best = top
        else:
            self.limited_by = "throughput"

    def _may_be_past_the_knee(self) -> bool:
        """Whether the last step, up to the cap, gave clearly less than its share."""
        if len(self._held) < 2:
            return False
        lower, top = self._held[-2:]
        in_proportion = lower.throughput * top.concurrency / lower.concurrency
        return top.throughput < (1 - _RESOLUTION) * in_proportion

    def _nears_a_limit(self) -> bool:
        lower, top = (trial.run for trial in self._held[-2:])
        figures = (
            (lower.ttft, top.ttft, self._limits.ttft),
            (lower.tpot, top.tpot, self._limits.tpot),
        )
        return any(
            now.p95 >= _RISING * before.p95 and _WITHIN_REACH * now.p95 >= limit
            for before, now, limit in figures
            if before and now and limit
        )


def _gains(lower: Trial, higher: Trial) -> bool:
    needed = 1 + _WORTHWHILE_GAIN * math.log2(higher.concurrency / lower.concurrency)
    return higher.throughput >= needed * lower.throughput


def _between(low: int, high: int) -> int | None:
    """None once they are close enough."""
    return (low + high) // 2 if high - low > max(1, _RESOLUTION * low) else None
