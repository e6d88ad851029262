"""The verdict on an engine, from its log, its health route, its metrics and a clock."""

import msgspec

from agent.core.fold import Fold
from agent.core.status import Health
from agent.core.vitals import Vitals
from agent.core.wording import duration, waiting_on

STATES = (
    "ok",
    "loading",
    "stuck",
    "calibrating",
    "saturated",
    "stalled",
    "failed",
    "crash_looping",
    "stopped",
    "unreachable",
    "blind",
    "unknown",
)
SERVING = ("ok", "saturated", "blind", "calibrating")
# In the order in which to look at them. Only the control server says "silent".
NEEDS_ACTION = ("crash_looping", "failed", "stalled", "stuck", "unreachable", "silent")


class Signs(msgspec.Struct, kw_only=True):
    """What the sidecar knows beside the log."""

    vitals: Vitals = msgspec.field(default_factory=Vitals)
    # Why nothing can be read, if so.
    source_problem: str | None = None
    catching_up: bool = False
    # The engine has an address, and the first probe of this start has not come back.
    probe_pending: bool = False
    probe_problem: str | None = None
    calibrating: bool = False


def judge(fold: Fold, signs: Signs) -> Health:
    vitals, failure = signs.vitals, fold.failure
    if signs.catching_up:
        return Health("unknown", "reading the log's history")
    if vitals.is_looping:
        last = fold.faults.last_fatal
        cause = f"; last {last.kind}: {last.message}" if last else ""
        return Health("crash_looping", f"{fold.failures_in_a_row} starts in a row failed{cause}")
    if failure:
        return Health("failed", f"{failure.kind}: {failure.message}")
    if fold.phase == "stopped":
        return Health("stopped", "the engine was shut down")
    if fold.phase == "loading":
        return _starting(fold, vitals)
    if signs.probe_problem and fold.backend:
        return Health("unreachable", signs.probe_problem)
    if fold.phase == "unknown":
        reason = signs.source_problem or _why_unknown(fold)
        return Health("blind", vitals.blindness) if vitals.blindness else Health("unknown", reason)
    if signs.probe_pending:
        return Health("unknown", "ready by its log; waiting for its health route")
    return _serving(fold, signs)


def _serving(fold: Fold, signs: Signs) -> Health:
    vitals, load = signs.vitals, fold.life.load
    if vitals.stalled_for is not None:
        held = (load.running or 0) + (load.waiting or 0)
        work = f"{held} open request{'s' * (held != 1)}" if held else "its metrics route hanging"
        waited = duration(round(vitals.stalled_for, 1))
        return Health("stalled", f"no progress for {waited}, with {work}")
    if signs.calibrating:
        return Health("calibrating", "measuring how much the engine can take")
    if vitals.blindness:
        return Health("blind", vitals.blindness)
    return Health("saturated", vitals.saturation) if vitals.saturation else Health("ok", "serving")


def _starting(fold: Fold, vitals: Vitals) -> Health:
    startup = fold.life.timeline.startup
    stage = startup.stage or "start-up"
    behind = f", {waiting_on(startup.waiting_on)}" if startup.waiting_on else ""
    if vitals.stuck_for is None:
        done = "" if startup.progress is None else f", {startup.progress:.0%}"
        return Health("loading", f"in {stage}{done}{behind}")
    if not behind and (startup.ranks or 1) > 1:
        behind = "; no rank can be singled out"
    return Health("stuck", f"stuck in {stage} for {duration(round(vitals.stuck_for))}{behind}")


def _why_unknown(fold: Fold) -> str:
    if not fold.lines.read:
        return "the log is empty so far"
    if fold.backend is None:
        return "no line is from a known engine; name it with --backend"
    return "the log shows no start and no request yet"
