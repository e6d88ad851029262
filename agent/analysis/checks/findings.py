"""Keeps the findings while their causes last, and keeps those periods out of the baseline."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from agent.analysis.checks import traffic
from agent.analysis.checks.baseline import Baseline
from agent.analysis.checks.check import Check, Comparison
from agent.analysis.checks.diagnosis import (
    CLEAR,
    HOLD,
    MIN_REQUESTS,
    PERIOD,
    Diagnosis,
    ModelRatio,
    Seen,
)
from agent.analysis.traffic.interval import Interval, latest, total
from agent.reading.engine_setup import describe_changes
from agent.schema.problems import Problem
from parsers.events import Setting

# In windows: how far back the period may reach for enough requests.
_MAX_PERIOD = 4.0
# In windows: how long a slowdown that may be a burst must last.
_LONG_HOLD = 1.0
# A change that has lasted for a week of default windows is the new normal.
_MAX_AGE = 2016
_HALF_A_DAY = 12 * 3600


class FindingContext(NamedTuple):
    setup: dict[str, Setting]
    # Hints by the finding's id, in the engine's own flags.
    remedies: Mapping[str, str]
    gpu_slowdown: str | None
    model_ratio: ModelRatio


@dataclass
class _Tracked:
    finding: Problem
    is_shown: bool = False
    age: float = 0.0
    unseen_for: float = 0.0


class FindingWatch:
    def __init__(self, baseline: Baseline, window: float) -> None:
        self._baseline = baseline
        self._window = window
        self._usual = baseline.traffic
        # The period that is compared. Its first `_tainted` intervals were part of a finding.
        self._period: deque[Interval] = deque()
        self._tainted = 0
        # Earlier intervals that join the baseline only if the trouble in them comes to nothing.
        self._doubtful: list[Interval] = []
        self._is_suspicious = False
        self._setup: dict[str, Setting] = {}
        self._tracked: dict[Check, _Tracked] = {}

    @property
    def findings(self) -> list[Problem]:
        return [tracked.finding for tracked in self._tracked.values() if tracked.is_shown]

    @property
    def is_quiet(self) -> bool:
        """Whether nothing is wrong, and nothing seems to be going wrong."""
        return not (self._tracked or self._is_suspicious)

    def end_run(self) -> None:
        """Note that the engine has stopped, so that what follows is compared with all before it."""
        self._retire(keep=0, trouble_began=math.inf)
        self._tracked = {}

    def update(self, interval: Interval, context: FindingContext) -> None:
        self._setup = context.setup
        if context.setup.get("model") != self._baseline.setup.get("model"):
            self._reset()
        period = self._period
        period.append(interval)
        if not (self._tracked or any(part.requests or part.reloads for part in period)):
            period.clear()  # an idle worker has nothing to compare, or to learn
            self._tainted = 0
            self._is_suspicious = False
            return
        wanted = latest(period, PERIOD * self._window, MIN_REQUESTS)
        kept = latest(wanted, _MAX_PERIOD * self._window)
        diagnosis = self._diagnose(kept, context)
        self._is_suspicious = diagnosis.slowdown_began < math.inf
        self._track(diagnosis.found, kept, context.remedies)
        if self.findings:
            self._tainted = len(period)
            self._doubtful = []
        starts = (tracked.finding.since or 0 for tracked in self._tracked.values())
        self._retire(len(kept), min((diagnosis.slowdown_began, *starts)))

    def _reset(self) -> None:
        self._baseline.reset(self._setup)
        self._usual = self._baseline.traffic
        self._tracked = {}
        self._tainted = 0
        self._doubtful = []

    def _retire(self, keep: int, trouble_began: float) -> None:
        while len(self._period) > keep:
            oldest = self._period.popleft()
            if self._tainted:
                self._tainted -= 1
            else:
                self._doubtful.append(oldest)
        # Trouble that comes and goes for this long without a finding is normal.
        overdue = len(self._doubtful) - len(latest(self._doubtful, _MAX_PERIOD * self._window))
        while self._doubtful and (self._doubtful[0].began < trouble_began or overdue > 0):
            self._learn(self._doubtful.pop(0))
            overdue -= 1

    def _learn(self, interval: Interval) -> None:
        # A new set-up that has caused no finding is the normal one from now on.
        if describe_changes(self._baseline.setup, self._setup):
            self._baseline.reset(self._setup)
        self._baseline.setup = self._setup
        self._baseline.add(interval, self._window)
        self._usual = self._baseline.traffic

    def _diagnose(self, intervals: list[Interval], context: FindingContext) -> Diagnosis:
        comparison = Comparison(
            now=total(intervals),
            usual=self._usual,
            changes=describe_changes(self._baseline.setup, context.setup),
            gpu_slowdown=context.gpu_slowdown,
            has_queue=any(finding.id == traffic.QUEUEING.id for finding in self.findings),
        )
        diagnosis = Diagnosis(intervals, comparison, self._tracked, self._window)
        diagnosis.find_symptoms()
        diagnosis.find_causes(context.model_ratio, has_findings=bool(self.findings))
        return diagnosis

    def _track(
        self, found: Mapping[Check, Seen], intervals: Sequence[Interval], hints: Mapping[str, str]
    ) -> None:
        for check, seen in found.items():
            new = _Tracked(Problem(check.id, since=seen.began // 1))
            tracked = self._tracked.setdefault(check, new)
            hint = hints.get(check.id, check.hint)
            tracked.finding = Problem(check.id, _dated(seen, tracked), hint, tracked.finding.since)
            hold = HOLD if seen.is_sure else _LONG_HOLD
            tracked.is_shown |= tracked.age >= hold * self._window and seen.ended is None
            tracked.unseen_for = 0.0
        last = total(latest(intervals, CLEAR * self._window))
        # An engine that has become very slow ends no request for long, and has not recovered.
        is_undecided = not last.requests and bool(last.running.value) and not found
        for check, tracked in list(self._tracked.items()):
            tracked.age += intervals[-1].seconds
            if check not in found and not is_undecided:
                tracked.unseen_for += intervals[-1].seconds
                if not tracked.is_shown or tracked.unseen_for >= CLEAR * self._window:
                    del self._tracked[check]
        if any(tracked.age > _MAX_AGE * self._window for tracked in self._tracked.values()):
            self._reset()


def _dated(seen: Seen, tracked: _Tracked) -> str:
    since = datetime.fromtimestamp(tracked.finding.since or 0, UTC)
    began = f"{since:%b %-d, %H:%M}" if tracked.age > _HALF_A_DAY else f"{since:%H:%M}"
    if seen.ended is None:
        return f"Since {began} UTC {seen.words}."
    until = datetime.fromtimestamp(seen.ended, UTC)
    return f"From {began} to {until:%H:%M} UTC {seen.words}. This has ended."
