"""The verdict on an engine, from its log, its health route, its metrics and a clock."""

import msgspec

from agent.analysis.health.timers import HealthTimers
from agent.reading.engine_state import EngineState
from agent.render.formatting import duration, waiting_on
from agent.schema.status import Health

STATES = (
    "ok",
    "loading",
    "stuck",
    "calibrating",
    "saturated",
    "degraded",
    "asleep",
    "stalled",
    "failed",
    "crash_looping",
    "stopped",
    "unreachable",
    "blind",
    "unknown",
)
SERVING = ("ok", "degraded", "saturated", "blind", "calibrating")
# In the order in which to look at them. Only the control server says "silent".
NEEDS_ACTION = ("crash_looping", "failed", "stalled", "stuck", "unreachable", "silent", "degraded")


class HealthInputs(msgspec.Struct, kw_only=True):
    """What the sidecar knows beside the log."""

    timers: HealthTimers = msgspec.field(default_factory=HealthTimers)
    # Why nothing can be read, if so.
    source_problem: str | None = None
    catching_up: bool = False
    # What the health route said while the log was being read, until the first ordinary probe.
    early_verdict: Health | None = None
    # The engine has an address, and the first probe of this start has not come back.
    probe_pending: bool = False
    probe_problem: str | None = None
    # The problem is only that its health route is slow.
    probe_hangs: bool = False
    has_log: bool = True
    calibrating: bool = False
    canary_problem: str | None = None
    # A limit that is missed, or a hardware fault.
    degradation: str | None = None
    # What could go wrong without the sidecar seeing it.
    unseen: str | None = None
    # What is wrong with the engine's processes.
    process_problem: str | None = None


def evaluate(state: EngineState, inputs: HealthInputs) -> Health:
    early = inputs.early_verdict
    if inputs.catching_up:
        return early or Health("unknown", "the sidecar is reading the existing log")
    health = _of_current_log(state, inputs)
    return early if early and inputs.probe_pending and health.state == "unknown" else health


def by_health_route(problem: str | None) -> Health:
    """The verdict while the end of the log has yet to be read."""
    behind = "the totals are still catching up with the log"
    if problem:
        return Health("unreachable", f"{problem.rstrip('.')}; {behind}")
    return Health("ok", f"the health route answers; {behind}")


def _of_current_log(state: EngineState, inputs: HealthInputs) -> Health:
    if inputs.timers.is_looping:
        last = state.faults.last_fatal
        cause = f"; the last failure was {last.kind}: {last.message}" if last else ""
        return Health("crash_looping", f"{state.failures_in_a_row} starts in a row failed{cause}")
    return of_this_start(state, inputs)


def of_this_start(state: EngineState, inputs: HealthInputs) -> Health:
    """The verdict apart from a crash loop."""
    timers, failure = inputs.timers, state.failure
    if failure:
        return Health("failed", f"{failure.kind}: {failure.message}")
    if state.phase == "stopped":
        return Health("stopped", "the engine was shut down")
    if state.phase == "loading":
        return _starting(state, timers)
    if state.run.is_asleep and state.phase == "ready":
        return Health("asleep", "the engine was put to sleep or paused")
    if timers.stall.has_victims and (inputs.probe_hangs or not inputs.probe_problem):
        return Health("stalled", timers.stall.reason)
    # On an overloaded host the health route can time out while requests go on finishing.
    is_only_slow = inputs.probe_hangs and timers.has_moved_lately
    if inputs.probe_problem and (state.backend or not inputs.has_log) and not is_only_slow:
        if inputs.process_problem:
            return Health(
                "unreachable", f"{inputs.probe_problem.rstrip('.')}; {inputs.process_problem}"
            )
        return Health("unreachable", inputs.probe_problem)
    if state.phase == "unknown":
        reason = inputs.source_problem or _why_unknown(state)
        if not inputs.has_log:
            return Health("unknown", "the engine's API has not described it yet")
        return Health("blind", timers.blindness) if timers.blindness else Health("unknown", reason)
    if inputs.probe_pending:
        return Health("unknown", "the log says ready, and the first health probe is pending")
    return _serving(inputs)


def _serving(inputs: HealthInputs) -> Health:
    timers = inputs.timers
    if timers.stall.is_stalled:
        return Health("stalled", timers.stall.reason)
    if inputs.canary_problem:
        return Health("stalled", inputs.canary_problem)
    if inputs.calibrating:
        return Health("calibrating", "a load test is measuring the engine's capacity")
    if inputs.degradation:
        return Health("degraded", inputs.degradation)
    if timers.blindness:
        return Health("blind", timers.blindness)
    if timers.saturation:
        return Health("saturated", timers.saturation)
    return Health("ok", f"no fault is seen, but {inputs.unseen}" if inputs.unseen else "serving")


def _starting(state: EngineState, timers: HealthTimers) -> Health:
    startup = state.run.timeline.startup
    stage = startup.stage or "start-up"
    behind = f", {waiting_on(startup.waiting_on)}" if startup.waiting_on else ""
    if timers.stuck_for is None:
        done = "" if startup.progress is None else f", {startup.progress:.0%}"
        return Health("loading", f"in stage {stage}{done}{behind}")
    if not behind and (startup.ranks or 1) > 1:
        behind = "; the log does not show which rank is behind"
    return Health(
        "stuck", f"no progress in stage {stage} for {duration(round(timers.stuck_for))}{behind}"
    )


def _why_unknown(state: EngineState) -> str:
    if not state.lines.read:
        return "the log is empty so far"
    if state.backend is None:
        return "no log line is from a known engine; name the engine with --backend"
    return "the log shows no start and no request yet"
