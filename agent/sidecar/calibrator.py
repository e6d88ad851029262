"""Decides when the sidecar calibrates, and stops it when the engine has other work."""

import random
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from agent.calibration.fingerprint import fingerprint
from agent.calibration.plan import Plan, shortfall, size_workload
from agent.core.calibration import Calibration
from agent.core.errors import UsageError
from agent.core.fold import Fold
from agent.core.status import Gpu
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


@dataclass
class _Attempt:
    child: CalibrationChild
    fingerprint: str
    at_startup: bool
    began: float
    start: int
    # The engine's counts before our first request.
    requests_before: int
    ended_before: int
    result_came: float | None = None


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
        self.note: str | None = None
        self.warning: str | None = None
        self._attempt: _Attempt | None = None
        self._activity: object = None
        self._quiet_since = self._not_before = 0.0
        self._back_off = QUIET_SPELL

    @property
    def running(self) -> bool:
        return self._attempt is not None

    def holds_readiness(self, now: float) -> bool:
        attempt, budget = self._attempt, self._settings.calibration.budget
        return attempt is not None and attempt.at_startup and now - attempt.began < budget

    def step(self, fold: Fold, finding: Finding | None, gpus: list[Gpu], now: float) -> None:
        """Call it after reading the log: what the child has sent is then never behind that."""
        if self._attempt is not None:
            self._guard(self._attempt, fold, now)
        if self._attempt is not None:
            return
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
            plan = Plan(finding.target.url, self._api_key, engine, self._settings.calibration)
            self._consider(plan, when, fold, gpus, now)
        if when == "never" and self.note:
            self.note = _OFF

    def stop(self, fold: Fold) -> None:
        if self._attempt is not None:
            self._end(self._attempt, fold)

    def _consider(
        self, plan: Plan, when: CalibrateWhen, fold: Fold, gpus: list[Gpu], now: float
    ) -> None:
        key = fingerprint(plan, fold.life.model, fold.life.settings, gpus)
        if result := self._results.get(key):
            self.shown, self.note = result, None
            self.warning = shortfall(result, plan.options)
            return
        if self.shown and not self.shown.stale:
            self.shown, self.warning = replace(self.shown, stale=True), None
        attempts, life = self._attempts, fold.life
        untouched = life.ready_line_seen and life.requests <= attempts.sent
        at_startup = untouched and attempts.gave_up is None
        is_quiet = now >= max(self._quiet_since + QUIET_SPELL, self._not_before)
        self.note = _OFF if when == "never" else self._obstacle(plan, fold, key)
        if self.note:
            return
        if at_startup or (when == "idle" and is_quiet):
            self.note = "calibrating"
            child = CalibrationChild(plan)
            self._attempt = _Attempt(
                child, key, at_startup, now, fold.starts, life.requests, life.ended
            )
        elif when == "idle":
            self.note = attempts.gave_up or "waiting for a quiet spell"
        else:
            self.note = attempts.gave_up or (
                "the engine may have customers; --calibrate idle waits for a quiet spell"
            )

    def _obstacle(self, plan: Plan, fold: Fold, key: str) -> str | None:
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
        # Our first request may make a running server load its model.
        if fold.phase not in ("ready", "loading") or fold.starts != attempt.start:
            if fold.phase != "stopped":
                deaths = self._attempts.deaths
                deaths[attempt.fingerprint] = deaths.get(attempt.fingerprint, 0) + 1
            self._give_up(attempt, fold, now, "the engine stopped serving")
        elif life.requests - attempt.requests_before > child.sent:
            self._give_up(attempt, fold, now, "other requests arrived")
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
                self._keep(replace(child.result, fingerprint=attempt.fingerprint))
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
        fold.requests.calibration = (fold.requests.calibration or 0) + attempt.child.succeeded
