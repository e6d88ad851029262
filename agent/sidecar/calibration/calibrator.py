"""Decides when the sidecar calibrates, and stops it when the engine has other work."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from agent.errors import UsageError
from agent.loadtest.calibrate.fingerprint import earlier_fingerprints, fingerprint
from agent.loadtest.calibrate.plan import Plan, shortfall, size_workload
from agent.reading.inputs import CalibrationServed
from agent.schema.calibration import Calibration
from agent.schema.hardware import Gpu, engine_gpus, own_gpus, throttled_for
from agent.schema.report import Command
from agent.sidecar.calibration.child import CalibrationChild
from agent.sidecar.collectors.schedule import ProbeResult
from agent.sidecar.settings import CalibrateWhen, Settings
from agent.sidecar.state.store import StateStore

QUIET_PERIOD = 60.0
_MAX_BACK_OFF = 3600.0
_KEPT_RESULTS = 16
_MAX_DEATHS = 2
_OFF = "Calibration is turned off. See --calibrate."
_RUNNING = "Calibration is running."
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
    first_success: float | None = None
    result_came: float | None = None
    # How many of the child's successes are in the status.
    counted: int = 0
    throttle_reasons: set[str] = field(default_factory=set)


class Calibrator:
    def __init__(self, settings: Settings, store: StateStore) -> None:
        self._settings, self._store = settings, store
        self._state, self._attempts = store.checkpoint.engine, store.checkpoint.attempts
        self._state.apply(CalibrationServed(0))
        stored = store.calibrations.values()
        results = [msgspec.json.decode(body, type=Calibration) for body in stored]
        results.sort(key=lambda result: result.time or 0)
        self._results = {str(result.fingerprint): result for result in results}
        self.shown = results[-1] if results else None
        # `shown`, once it is known to be of the engine as it runs now.
        self.current: Calibration | None = None
        self.note: str | None = None
        self.warning: str | None = None
        self._attempt: _Attempt | None = None
        self._activity: object = None
        self._quiet_since = self._not_before = 0.0
        self._back_off = QUIET_PERIOD
        self._is_paused, self._ran_at = False, -math.inf
        self._offered_start: int | None = None
        self._knows_commands = True
        self._sent_earlier = 0
        # It would have begun, but the fleet's calibration may be paused.
        self.awaits_server = False

    @property
    def running(self) -> bool:
        return self._attempt is not None

    @property
    def sent(self) -> int:
        """The requests of all attempts since the sidecar's start."""
        if self._attempt is None:
            return self._sent_earlier
        self._attempt.child.read()
        return self._sent_earlier + self._attempt.child.sent

    @property
    def has_given_up(self) -> bool:
        is_off = self._settings.when_to_calibrate(self._state.backend) == "never"
        return self._attempts.gave_up is not None or (is_off and self.note is not None)

    def holds_readiness(self, now: float) -> bool:
        attempt, budget = self._attempt, self._settings.calibration.budget
        if not self._settings.holds_readiness:
            return False
        if self.awaits_server:
            return True
        return attempt is not None and attempt.holds_readiness and now - attempt.began < budget

    def may_be_the_load(self, now: float) -> bool:
        return self.running or now - self._ran_at < _LOAD_LINGERS

    def _apply_commands(self, commands: Sequence[Command] | None) -> None:
        """None while the control server's first answer is awaited."""
        self._knows_commands = commands is not None
        self._is_paused = any(each.kind == "pause_calibration" for each in commands or ())
        for each in commands or ():
            if each.kind == "recalibrate" and each.id != self._attempts.last_request:
                self._attempts.last_request, self._attempts.is_asked = each.id, True
                self._attempts.gave_up, self._not_before = None, 0.0

    def step(
        self,
        probe: ProbeResult | None,
        gpus: list[Gpu],
        commands: Sequence[Command] | None,
        now: float,
    ) -> None:
        self._apply_commands(commands)
        if self._attempt is not None:
            self._ran_at = now
            for gpu in own_gpus(gpus):
                self._attempt.throttle_reasons.update(throttled_for(gpu))
            self._guard(self._attempt, now)
        if self._attempt is not None:
            return
        self.awaits_server, self.current = False, None
        attempts, when = self._attempts, self._settings.when_to_calibrate(self._state.backend)
        if attempts.start != self._state.starts:
            attempts.start, attempts.sent, attempts.gave_up = self._state.starts, 0, None
        activity = (
            self._state.starts,
            self._state.phase,
            self._state.run.requests,
            self._state.run.load,
        )
        if activity != self._activity or self._state.run.load.running:
            self._activity, self._quiet_since = activity, now
        if self._state.phase != "ready" or (probe and probe.problem):
            self.note = "Calibration is waiting for the engine to serve."
        elif probe is None:
            self.note = "Calibration needs the engine's address. Set --engine-url."
        elif probe.description is None:
            self.note = f"Calibration cannot start. {probe.why_undescribed}"
        else:
            limits = self._state.run.capacity
            engine = replace(
                probe.description,
                context_tokens=probe.description.context_tokens or limits.context_tokens,
                concurrency=probe.description.concurrency or limits.concurrency,
                kv_tokens=probe.description.kv_tokens or limits.kv_tokens,
            )
            plan = Plan(
                probe.url, probe.api_key, engine, self._settings.calibration, _PAUSE, probe.verify
            )
            self._consider(plan, when, gpus, now)
        if (
            self._state.phase == "ready"
            and (self._is_paused or self.current)
            and not self.awaits_server
        ):
            self._offered_start = self._state.starts
        if when == "never":
            self.note, attempts.is_asked = self.note and _OFF, False

    def stop(self) -> None:
        if self._attempt is not None:
            self._end(self._attempt)

    def _consider(self, plan: Plan, when: CalibrateWhen, gpus: list[Gpu], now: float) -> None:
        attempts, run = self._attempts, self._state.run
        setup = self._state.setup(engine_gpus(gpus))
        key = fingerprint(plan, setup)
        if key not in self._results:
            earlier = earlier_fingerprints(plan, setup, gpus)
            if found := next((each for each in earlier if each in self._results), None):
                self._keep(replace(self._results.pop(found), fingerprint=key))
        if result := self._results.get(key):
            self.shown, self.current, self.note = result, result, None
            self.warning = shortfall(result, plan.options)
            if not attempts.is_asked:
                return
        elif self.shown and not self.shown.stale:
            self.shown, self.warning = replace(self.shown, stale=True), None
        untouched = run.ready_line_seen and run.requests <= attempts.sent
        at_startup = untouched and attempts.gave_up is None
        is_quiet = now >= max(self._quiet_since + QUIET_PERIOD, self._not_before)
        self.note = _OFF if when == "never" else self._obstacle(plan, key)
        if self.note:
            return
        if at_startup and not self._knows_commands:
            self.note, self.awaits_server = _RUNNING, True
        elif at_startup or (when == "idle" and is_quiet):
            self.note = _RUNNING
            # An engine that has been offered as ready stays so.
            holds = at_startup and self._offered_start != self._state.starts
            child = CalibrationChild(plan)
            self._attempt = _Attempt(
                child, key, holds, now, self._state.starts, run.requests, run.ended
            )
        elif when == "idle":
            self.note = attempts.gave_up or "Calibration is waiting for the engine to be idle."
        else:
            self.note = attempts.gave_up or (
                "The engine is not calibrated, because it may be serving clients. "
                "With --calibrate idle it is calibrated when it is idle."
            )

    def _obstacle(self, plan: Plan, key: str) -> str | None:
        if self._is_paused:
            return "The control server has paused calibration."
        if self._state.requests.finished is None:
            return "Calibration cannot start, because this log would not show other traffic."
        if self._attempts.deaths.get(key, 0) >= _MAX_DEATHS:
            return "The engine died under calibration twice, so it is not calibrated again."
        try:
            size_workload(plan.engine, plan.options)
        except UsageError as error:
            return str(error)
        return None

    def _guard(self, attempt: _Attempt, now: float) -> None:
        child, run = attempt.child, self._state.run
        child.read()  # it announces a request before sending it, so it is never behind the log
        self._count(attempt)
        # Our first request may make a running server load its model.
        if self._state.phase not in ("ready", "loading") or self._state.starts != attempt.start:
            if self._state.phase != "stopped":
                deaths = self._attempts.deaths
                deaths[attempt.fingerprint] = deaths.get(attempt.fingerprint, 0) + 1
            self._give_up(attempt, now, "The engine stopped serving.")
        elif run.requests - attempt.requests_before > child.sent:
            self._give_up(attempt, now, "Other requests arrived.")
        elif self._is_unlogged(attempt, now):
            why = "Its requests do not show in the log, so the server may be another engine."
            self._give_up(attempt, now, why)
        elif self._is_paused:
            self._end(attempt)
        elif child.result is None:
            if now - attempt.began > self._settings.calibration.budget + _CHILD_GRACE:
                self._give_up(attempt, now, "It took longer than --budget.")
        else:
            # Until the log has caught up, another's request can hide among ours.
            attempt.result_came = attempt.result_came or now
            logged = run.ended - attempt.ended_before >= child.sent
            if child.result.sustained is None:
                if now - attempt.result_came > _LOG_GRACE:  # time for a death to show
                    self._give_up(attempt, now, str(child.result.error))
            elif child.succeeded and run.requests == attempt.requests_before:
                return  # it is given up if the log goes on showing nothing
            elif logged or now - attempt.result_came > _LOG_GRACE:
                child.result.fingerprint = attempt.fingerprint
                child.result.throttle_reasons = sorted(attempt.throttle_reasons)
                self._keep(child.result)
                self._attempts.is_asked = False
                self._end(attempt)

    def _is_unlogged(self, attempt: _Attempt, now: float) -> bool:
        if self._state.run.requests > attempt.requests_before or not attempt.child.succeeded:
            return False
        attempt.first_success = attempt.first_success or now
        # Without a log, requests show only at the next scrape.
        scrapes = 0 if self._settings.has_log else 2 * self._settings.scrape_interval
        return now - attempt.first_success > _LOG_GRACE + scrapes

    def _keep(self, result: Calibration) -> None:
        self._results[str(result.fingerprint)] = result
        self._results = dict(list(self._results.items())[-_KEPT_RESULTS:])
        self._store.calibrations = {k: msgspec.json.encode(v) for k, v in self._results.items()}
        self._back_off = QUIET_PERIOD

    def _give_up(self, attempt: _Attempt, now: float, why: str) -> None:
        self._end(attempt)
        self._attempts.gave_up = f"Calibration was abandoned. {why}"
        self._back_off = min(2 * self._back_off, _MAX_BACK_OFF)
        self._not_before = now + self._back_off * random.uniform(0.5, 1)

    def _end(self, attempt: _Attempt) -> None:
        self._attempt = None
        attempt.child.end()
        self._attempts.sent += attempt.child.sent
        self._sent_earlier += attempt.child.sent
        self._count(attempt)

    def _count(self, attempt: _Attempt) -> None:
        gained, attempt.counted = attempt.child.succeeded - attempt.counted, attempt.child.succeeded
        self._state.apply(CalibrationServed(gained))
