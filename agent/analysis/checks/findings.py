"""Keeps the findings while their causes last, and keeps those periods out of the baseline."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from agent.analysis.checks import causes
from agent.analysis.checks.baseline import Baseline
from agent.analysis.checks.slowdown import Slowdown, find_slowdowns, still_slower
from agent.analysis.traffic.interval import Interval, latest, total
from agent.reading.engine_setup import describe_changes
from agent.schema.problems import Problem
from parsers.events import Setting

_MIN_REQUESTS, _PARTS = 12, 3
# In windows: the period that is compared, and how far back it may reach for enough requests.
_PERIOD, _MAX_PERIOD = 0.6, 4.0
_HOLD, _LONG_HOLD, _CLEAR = 0.1, 1.0, 0.3
# A change that has lasted for a week of default windows is the new normal.
_MAX_AGE = 2016
# The latency that each cause shows in most plainly, if that one has risen.
_SHOWS_IN = {"longer_replies": "e2e", "engine_slower": "e2e", "cpu_contention": "e2e"}


class Circumstances(NamedTuple):
    setup: dict[str, Setting]
    # Hints by the finding's id, in the engine's own flags.
    remedies: Mapping[str, str]
    gpu_slowdown: str | None = None
    # By the performance model, how many times as long the same work takes in the first period.
    compare_with_model: Callable[[Interval, Interval], float | None] = lambda *_: None


class _Seen(NamedTuple):
    words: str
    began: float
    # If not, it may be a random burst, and must last longer before it is shown.
    is_sure: bool = True
    # When the latest requests stopped showing it.
    ended: float | None = None


@dataclass
class _Tracked:
    finding: Problem
    is_shown: bool = False
    age: float = 0.0
    unseen_for: float = 0.0


class FindingWatch:
    def __init__(self, baseline: Baseline, window: float) -> None:
        self._baseline, self._window = baseline, window
        self._usual = baseline.traffic
        # The period that is compared. Its first `_tainted` intervals were part of a finding.
        self._period: deque[Interval] = deque()
        self._tainted = 0
        # Earlier intervals that join the baseline only if the trouble in them comes to nothing.
        self._doubtful: list[Interval] = []
        self._is_suspicious = False
        self._setup: dict[str, Setting] = {}
        self._tracked: dict[str, _Tracked] = {}

    @property
    def findings(self) -> list[Problem]:
        held = (self._tracked.get(name) for name in causes.FINDING_IDS)
        return [each.finding for each in held if each and each.is_shown]

    @property
    def is_quiet(self) -> bool:
        """Nothing is wrong, and nothing seems to be going wrong."""
        return not (self._tracked or self._is_suspicious)

    def end_run(self) -> None:
        """The engine has stopped, so what follows is compared with all that came before."""
        self._retire(keep=0, trouble_began=math.inf)
        self._tracked = {}

    def update(self, interval: Interval, given: Circumstances) -> None:
        self._setup, period = given.setup, self._period
        if given.setup.get("model") != self._baseline.setup.get("model"):
            self._reset()
        period.append(interval)
        if not (self._tracked or any(each.requests or each.reloads for each in period)):
            period.clear()  # an idle worker has nothing to compare, or to learn
            self._tainted, self._is_suspicious = 0, False
            return
        wanted = len(latest(period, _PERIOD * self._window, _MIN_REQUESTS))
        wanted = min(wanted, len(latest(period, _MAX_PERIOD * self._window)))
        kept = list(period)[-wanted:]
        found, trouble_began = self._diagnose(kept, given)
        self._is_suspicious = trouble_began < math.inf
        self._track(found, kept, given.remedies)
        if self.findings:
            self._tainted, self._doubtful = len(period), []
        began = (each.finding.since or 0 for each in self._tracked.values())
        self._retire(wanted, min((trouble_began, *began)))

    def _reset(self) -> None:
        self._baseline.reset(self._setup)
        self._usual, self._tracked, self._tainted = self._baseline.traffic, {}, 0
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

    def _diagnose(
        self, intervals: list[Interval], given: Circumstances
    ) -> tuple[dict[str, _Seen], float]:
        """Also says when trouble began that has not lasted long enough to be a finding."""
        now, usual, parts = total(intervals), self._usual, _split(intervals)
        newest = total(latest(intervals, _CLEAR * self._window, 2))
        found: dict[str, _Seen] = {}

        def add(name: str, words: str | None, shows: Callable[[Interval], object]) -> None:
            if words and (shows(newest) if name in self._tracked else all(map(shows, parts))):
                found[name] = _Seen(words, _first(shows, intervals))

        add("requests_failing", causes.failures(now, usual), lambda part: part.failures)
        add("model_reloads", causes.reloads(now, usual), lambda part: part.reloads)
        add("kv_cache_full", causes.full_cache(now, usual), _is_short_of_cache)
        # Much of the time that a model load costs is in the latency of the request that caused it.
        if now.requests < _MIN_REQUESTS / (2 if self._tracked else 1) or "model_reloads" in found:
            return found, math.inf
        is_whole = now.seconds >= _PERIOD * self._window / 2
        # A short baseline has seen only the requests that were quick to end.
        has_baseline = usual.seconds >= max(self._window / 3, 5 * (usual.mean_latency("e2e") or 0))
        slowdowns = find_slowdowns(now, usual) if has_baseline else []
        lasting = [each for each in slowdowns if is_whole and all(map(each.shows_in, parts))]
        ongoing = [each for each in slowdowns if each.shows_in(newest, leniency=0.6)]
        weak = [each for each in still_slower(now, usual) if each.shows_in(newest, 0.7)]
        if shown := lasting or ongoing or (weak if self.findings else []):
            changes = describe_changes(self._baseline.setup, given.setup)
            ratio = given.compare_with_model(now, usual)
            has_queue = any(each.id == "queueing" for each in self.findings)
            comparison = causes.Comparison(
                now, usual, changes, given.gpu_slowdown, ratio, has_queue
            )
            reasons, is_sure = causes.explain(comparison)
            for name, why in reasons.items():
                if lasting or (name in self._tracked and (ongoing or is_sure)):
                    figure = next((x for x in shown if x.name == _SHOWS_IN.get(name)), shown[0])
                    found.setdefault(
                        name,
                        self._seen(name, figure, why, comparison, intervals, given)._replace(
                            is_sure=is_sure
                        ),
                    )
        return found, min((_first(x.shows_in, intervals) for x in ongoing), default=math.inf)

    def _seen(
        self,
        name: str,
        figure: Slowdown,
        why: str,
        comparison: causes.Comparison,
        intervals: list[Interval],
        given: Circumstances,
    ) -> _Seen:
        """The figures are of the slow part of the period, which the rest would water down."""
        slow = figure.slowest_stretch(intervals)
        if total(slow).requests < _MIN_REQUESTS / 2:
            slow = intervals
        during, usual = total(slow), comparison.usual
        ratio = given.compare_with_model(during, usual)
        reasons, _ = causes.explain(comparison._replace(now=during, model_ratio=ratio))
        after = total(each for each in intervals if each.began > slow[-1].began)
        is_over = after.requests >= _MIN_REQUESTS / 2 and after.seconds >= _HOLD * self._window / 2
        is_over = is_over and not figure.shows_in(after, leniency=0.3)
        words = f"{figure.describe(during, usual, is_over=is_over)}: {reasons.get(name, why)}"
        return _Seen(words, slow[0].began, ended=after.began if is_over else None)

    def _track(
        self,
        found: Mapping[str, _Seen],
        intervals: Sequence[Interval],
        remedies: Mapping[str, str],
    ) -> None:
        seconds, last = intervals[-1].seconds, total(latest(intervals, _CLEAR * self._window))
        # An engine that has become very slow ends no request for long, and has not recovered.
        is_undecided = not last.requests and bool(last.running.value) and not found
        for name, (words, began, is_sure, ended) in found.items():
            tracked = self._tracked.setdefault(name, _Tracked(Problem(name, since=began // 1)))
            since = datetime.fromtimestamp(tracked.finding.since or 0, UTC)
            day = since.strftime("%b %-d, ") * (tracked.age > 12 * 3600)
            text = f"Since {day}{since:%H:%M} UTC {words}."
            if ended is not None:
                until = datetime.fromtimestamp(ended, UTC)
                text = f"From {day}{since:%H:%M} to {until:%H:%M} UTC {words}. This has ended."
            tracked.finding = Problem(name, text, remedies[name], tracked.finding.since)
            has_lasted = tracked.age >= (_HOLD if is_sure else _LONG_HOLD) * self._window
            tracked.is_shown |= has_lasted and ended is None
            tracked.unseen_for = 0.0
        for name, tracked in list(self._tracked.items()):
            tracked.age += seconds
            if name not in found and not is_undecided:
                tracked.unseen_for += seconds
                if not tracked.is_shown or tracked.unseen_for >= _CLEAR * self._window:
                    del self._tracked[name]
        if any(each.age > _MAX_AGE * self._window for each in self._tracked.values()):
            self._reset()


def _split(intervals: Sequence[Interval]) -> list[Interval]:
    """Into parts with about as many requests each."""
    weights = [each.requests for each in intervals]
    weights = weights if sum(weights) >= _PARTS else [1] * len(intervals)
    parts: list[list[Interval]] = [[] for _ in range(_PARTS)]
    whole, passed = sum(weights), 0
    for each, weight in zip(intervals, weights, strict=True):
        parts[min(_PARTS - 1, int(_PARTS * (passed + weight / 2) / whole))].append(each)
        passed += weight
    return [total(part) for part in parts]


def _is_short_of_cache(part: Interval) -> bool:
    return bool(part.preemptions) or (part.kv_usage.value or 0) >= 0.8


def _first(shows: Callable[[Interval], object], intervals: Sequence[Interval]) -> float:
    return next(filter(shows, intervals), intervals[0]).began
