"""One attempt at calibration, which is given up as soon as the engine has other work."""

from msgspec.structs import replace

from agent.loadtest.calibrate.plan import Plan
from agent.reading.engine_state import EngineState
from agent.reading.inputs import CalibrationServed
from agent.schema.calibration import Calibration
from agent.schema.hardware import Gpu, own_gpus, throttled_for
from agent.sidecar.calibration.child import CalibrationChild
from agent.sidecar.settings import Settings

# The child has this long to start and stop, beside its budget.
_CHILD_GRACE = 5.0
# The engine has this long to log the last requests, or to show that they have killed it.
_LOG_GRACE = 2.0


class Attempt:
    def __init__(
        self, plan: Plan, key: str, settings: Settings, state: EngineState, now: float
    ) -> None:
        self.child = CalibrationChild(plan)
        self.fingerprint = key
        self.began = now
        self._settings = settings
        self._state = state
        self._start = state.starts
        # The engine's counts before our first request.
        self._requests_before = state.run.requests
        self._ended_before = state.run.ended
        self._first_success: float | None = None
        self._result_came: float | None = None
        # How many of the child's successes are in the status.
        self._counted = 0
        self._throttle_reasons: set[str] = set()

    @property
    def has_lost_engine(self) -> bool:
        # Our first request may make a running server load its model.
        return self._state.phase not in ("ready", "loading") or self._state.starts != self._start

    def outcome(self, gpus: list[Gpu], now: float) -> Calibration | str | None:
        """Return the result, the reason to give up, or None while it goes on."""
        for gpu in own_gpus(gpus):
            self._throttle_reasons.update(throttled_for(gpu))
        self.child.read()  # it announces a request before sending it, so the log is never ahead
        self._count_successes()
        if self.has_lost_engine:
            return "The engine stopped serving."
        if self._logged_requests > self.child.sent:
            return "Other requests arrived."
        if self._is_unlogged(now):
            return "Its requests do not show in the log, so the server may be another engine."
        if self.child.result is not None:
            return self._conclude(self.child.result, now)
        is_overdue = now - self.began > self._settings.calibration.budget + _CHILD_GRACE
        return "It took longer than --budget." if is_overdue else None

    def end(self) -> None:
        self.child.end()
        self._count_successes()

    def _conclude(self, result: Calibration, now: float) -> Calibration | str | None:
        self._result_came = self._result_came or now
        has_waited = now - self._result_came > _LOG_GRACE
        if result.sustained is None:
            return str(result.error) if has_waited else None
        if self.child.succeeded and not self._logged_requests:
            return None  # it is given up if the log goes on showing nothing
        # Until the log has caught up, another's request can hide among ours.
        has_caught_up = self._state.run.ended - self._ended_before >= self.child.sent
        if not (has_caught_up or has_waited):
            return None
        reasons = sorted(self._throttle_reasons)
        return replace(result, fingerprint=self.fingerprint, throttle_reasons=reasons)

    @property
    def _logged_requests(self) -> int:
        return self._state.run.requests - self._requests_before

    def _is_unlogged(self, now: float) -> bool:
        if self._logged_requests > 0 or not self.child.succeeded:
            return False
        self._first_success = self._first_success or now
        # Without a log, requests show only at the next scrape.
        scrapes = 0 if self._settings.has_log else 2 * self._settings.scrape_interval
        return now - self._first_success > _LOG_GRACE + scrapes

    def _count_successes(self) -> None:
        self._state.apply(CalibrationServed(self.child.succeeded - self._counted))
        self._counted = self.child.succeeded
