"""Decides when the sidecar calibrates, and stops it when the engine has other work."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from agent.calibration.fingerprint import fingerprint
from agent.calibration.plan import Plan, shortfall, size_workload
from agent.core.calibration import Calibration
from agent.core.errors import UsageError
from agent.core.fold import Fold
from agent.core.hardware import Gpu, engine_gpus
from agent.core.report import Request
from agent.sidecar.calibration_child import CalibrationChild
from agent.sidecar.checkpoint import Attempts
from agent.sidecar.prober import Finding
from agent.sidecar.settings import CalibrateWhen, Settings

QUIET_SPELL = 60.0
_LONGEST_BACK_OFF = 3600.0
_KEPT_RESULTS = 16
_MOST_DEATHS = 2
_OFF = "calibration is off; see --calibrate"
# For the child to start and stop, and then for the engine to log the last requests.
_CHILD_GRACE, _LOG_GRACE = 5.0, 2.0
# Between levels, longer than between two reads of the log: none of ours is open at one of them.
_PAUSE = 0.35
# vLLM logs its throughput over the last 10 s.
_LOAD_LINGERS = 12.0


@dataclass
class _Attempt:
    child: CalibrationChild
    fingerprint: str
    holds_readiness: bool
    began: float
    start: int
    # The engine's counts before our first request.
    requests_before: int
    ended_before: int
    result_came: float | None = None
    # How many of the child's successes are in the status.
    counted: int = 0
    throttle_reasons: set[str] = field(default_factory=set)


class Calibrator:
    def __init__(
        self, settings: Settings, api_key: str | None, attempts: Attempts, stored: dict[str, bytes]
    ) -> None:
        self._settings, self._api_key, self._attempts = settings, api_key, attempts
        results = [msgspec.json.decode(body, type=Calibration) for body in stored.values()]
        results.sort(key=lambda result: result.time or 0)
        self._results = {str(result.fingerprint): result for result in results}
        self.stored = stored
        self.shown = results[-1] if results else None
        # `shown`, once it is known to be of the engine as it runs now.
        self.current: Calibration | None = None
        self.note: str | None = None
        self.warning: str | None = None
        self._attempt: _Attempt | None = None
        self._activity: object = None
        self._quiet_since = self._not_before = 0.0
        self._back_off = QUIET_SPELL
        self._is_paused, self._ran_at = False, -math.inf
        self._offered_start: int | None = None
        self._has_heard = True
        # It would have begun, but the fleet's calibration may be paused.
        self.awaits_server = False

    @property
    def running(self) -> bool:
        return self._attempt is not None

    @property
    def has_given_up(self) -> bool:
        return self._attempts.gave_up is not None or self.note == _OFF

    def holds_readiness(self, now: float) -> bool:
        attempt, budget = self._attempt, self._settings.calibration.budget
        if self.awaits_server:
            return True
        return attempt is not None and attempt.holds_readiness and now - attempt.began < budget

    def may_be_the_load(self, now: float) -> bool:
        return self.running or now - self._ran_at < _LOAD_LINGERS

    def hear(self, requests: Sequence[Request] | None) -> None:
        """None while the control server's first answer is awaited."""
        self._has_heard = requests is not None
        self._is_paused = any(each.kind == "pause_calibration" for each in requests or ())
        for each in requests or ():
            if each.kind == "recalibrate" and each.id != self._attempts.last_request:
                self._attempts.last_request, self._attempts.is_asked = each.id, True
                self._attempts.gave_up, self._not_before = None, 0.0

    def step(self, fold: Fold, finding: Finding | None, gpus: list[Gpu], now: float) -> None:
        """Call it after reading the log: what the child has sent is then never behind that."""
        if self._attempt is not None:
            self._ran_at = now
            for gpu in engine_gpus(gpus):
                self._attempt.throttle_reasons.update(gpu.throttle_reasons or ())
            self._guard(self._attempt, fold, now)
        if self._attempt is not None:
            return
        self.awaits_server, self.current = False, None
        attempts, when = self._attempts, self._settings.when_to_calibrate(fold.backend)
        if attempts.start != fold.starts:
            attempts.start, attempts.sent, attempts.gave_up = fold.starts, 0, None
        activity = (fold.starts, fold.phase, fold.life.requests, fold.life.load)
        if activity != self._activity or fold.life.load.running:
            self._activity, self._quiet_since = activity, now
        if fold.phase != "ready" or (finding and finding.problem):
            self.note = "the engine is not serving"
        elif finding is None:
            self.note = "the engine's address is not known; set --engine-url"
        elif finding.description is None:
            self.note = finding.why_undescribed
        else:
            limits = fold.life.capacity
            engine = replace(
                finding.description,
                context_tokens=finding.description.context_tokens or limits.context_tokens,
                concurrency=finding.description.concurrency or limits.concurrency,
                kv_tokens=finding.description.kv_tokens or limits.kv_tokens,
            )
            plan = Plan(
                finding.target.url, self._api_key, engine, self._settings.calibration, _PAUSE
            )
            self._consider(plan, when, fold, gpus, now)
        if fold.phase == "ready" and (self._is_paused or self.current) and not self.awaits_server:
            self._offered_start = fold.starts
        if when == "never":
            self.note, attempts.is_asked = self.note and _OFF, False

    def stop(self, fold: Fold) -> None:
        if self._attempt is not None:
            self._end(self._attempt, fold)

    def _consider(
        self, plan: Plan, when: CalibrateWhen, fold: Fold, gpus: list[Gpu], now: float
    ) -> None:
        attempts, life = self._attempts, fold.life
        key = fingerprint(plan, life.model, life.settings, engine_gpus(gpus))
        # A result from when the engine's own GPUs could not be told apart is for all of them.
        for_all = fingerprint(plan, life.model, life.settings, gpus)
        if key not in self._results and for_all in self._results:
            self._keep(replace(self._results.pop(for_all), fingerprint=key))
        if result := self._results.get(key):
            self.shown, self.current, self.note = result, result, None
            self.warning = shortfall(result, plan.options)
            if not attempts.is_asked:
                return
        elif self.shown and not self.shown.stale:
            self.shown, self.warning = replace(self.shown, stale=True), None
        untouched = life.ready_line_seen and life.requests <= attempts.sent
        at_startup = untouched and attempts.gave_up is None
        is_quiet = now >= max(self._quiet_since + QUIET_SPELL, self._not_before)
        self.note = _OFF if when == "never" else self._obstacle(plan, fold, key)
        if self.note:
            return
        if at_startup and not self._has_heard:
            self.note, self.awaits_server = "calibrating", True
        elif at_startup or (when == "idle" and is_quiet):
            self.note = "calibrating"
            # An engine that has been offered as ready stays so.
            holds = at_startup and self._offered_start != fold.starts
            child = CalibrationChild(plan)
            self._attempt = _Attempt(child, key, holds, now, fold.starts, life.requests, life.ended)
        elif when == "idle":
            self.note = attempts.gave_up or "waiting for a quiet spell"
        else:
            self.note = attempts.gave_up or (
                "the engine may have customers; --calibrate idle waits for a quiet spell"
            )

    def _obstacle(self, plan: Plan, fold: Fold, key: str) -> str | None:
        if self._is_paused:
            return "the control server has paused calibration"
        if fold.requests.finished is None:
            return "the log shows no requests, so other traffic could not be seen"
        if self._attempts.deaths.get(key, 0) >= _MOST_DEATHS:
            return "the engine died under calibration twice, so it is not tried again"
        try:
            size_workload(plan.engine, plan.options)
        except UsageError as error:
            return str(error)
        return None

    def _guard(self, attempt: _Attempt, fold: Fold, now: float) -> None:
        child, life = attempt.child, fold.life
        child.read()
        self._count(attempt, fold)
        # Our first request may make a running server load its model.
        if fold.phase not in ("ready", "loading") or fold.starts != attempt.start:
            if fold.phase != "stopped":
                deaths = self._attempts.deaths
                deaths[attempt.fingerprint] = deaths.get(attempt.fingerprint, 0) + 1
            self._give_up(attempt, fold, now, "the engine stopped serving")
        elif life.requests - attempt.requests_before > child.sent:
            self._give_up(attempt, fold, now, "other requests arrived")
        elif self._is_paused:
            self._end(attempt, fold)
        elif child.result is None:
            if now - attempt.began > self._settings.calibration.budget + _CHILD_GRACE:
                self._give_up(attempt, fold, now, "it overran --budget")
        else:
            # Until the log has caught up, another's request can hide among ours.
            attempt.result_came = attempt.result_came or now
            logged = life.ended - attempt.ended_before >= child.sent
            if child.result.sustained is None:
                if now - attempt.result_came > _LOG_GRACE:  # time for a death to show
                    self._give_up(attempt, fold, now, str(child.result.error))
            elif logged or now - attempt.result_came > _LOG_GRACE:
                child.result.fingerprint = attempt.fingerprint
                child.result.throttle_reasons = sorted(attempt.throttle_reasons)
                self._keep(child.result)
                self._attempts.is_asked = False
                self._end(attempt, fold)

    def _keep(self, result: Calibration) -> None:
        self._results[str(result.fingerprint)] = result
        self._results = dict(list(self._results.items())[-_KEPT_RESULTS:])
        self.stored = {key: msgspec.json.encode(each) for key, each in self._results.items()}
        self._back_off = QUIET_SPELL

    def _give_up(self, attempt: _Attempt, fold: Fold, now: float, why: str) -> None:
        self._end(attempt, fold)
        self._attempts.gave_up = f"calibration was abandoned: {why}"
        self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF)
        self._not_before = now + self._back_off * random.uniform(0.5, 1)

    def _end(self, attempt: _Attempt, fold: Fold) -> None:
        self._attempt = None
        attempt.child.end()
        self._attempts.sent += attempt.child.sent
        self._count(attempt, fold)

    def _count(self, attempt: _Attempt, fold: Fold) -> None:
        gained, attempt.counted = attempt.child.succeeded - attempt.counted, attempt.child.succeeded
        fold.requests.calibration = (fold.requests.calibration or 0) + gained
