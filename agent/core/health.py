"""The verdict on an engine, from its log, its health route and a clock."""

import msgspec

from agent.core.fold import Fold
from agent.core.status import Health
from agent.core.wording import duration

STATES = ("ok", "loading", "stuck", "calibrating", "failed", "stopped", "unreachable", "unknown")


class Signs(msgspec.Struct, kw_only=True):
    """What the sidecar knows beside the log."""

    # Why nothing can be read, if so.
    source_problem: str | None = None
    catching_up: bool = False
    seconds_without_progress: float = 0.0
    stuck_after: float = 300.0
    # The engine has an address, and the first probe of this start has not come back.
    probe_pending: bool = False
    probe_problem: str | None = None
    calibrating: bool = False


def judge(fold: Fold, signs: Signs) -> Health:
    if signs.catching_up:
        return Health("unknown", "reading the log's history")
    if failure := fold.failure:
        return Health("failed", f"{failure.kind}: {failure.message}")
    if fold.phase == "stopped":
        return Health("stopped", "the engine was shut down")
    if fold.phase == "loading":
        return _starting(fold, signs)
    if signs.probe_problem:
        return Health("unreachable", signs.probe_problem)
    if fold.phase == "unknown":
        return Health("unknown", signs.source_problem or _why_unknown(fold))
    if signs.probe_pending:
        return Health("unknown", "ready by its log; waiting for its health route")
    if signs.calibrating:
        return Health("calibrating", "measuring how much the engine can take")
    return Health("ok", "serving")


def _starting(fold: Fold, signs: Signs) -> Health:
    startup = fold.life.timeline.startup
    stage = startup.stage or "start-up"
    ranks = ", ".join(map(str, startup.waiting_on))
    behind = f", waiting on rank{'s' * (len(startup.waiting_on) > 1)} {ranks}" if ranks else ""
    if signs.seconds_without_progress >= signs.stuck_after:
        waited = duration(round(signs.seconds_without_progress))
        return Health("stuck", f"stuck in {stage} for {waited}{behind}")
    done = "" if startup.progress is None else f", {startup.progress:.0%}"
    return Health("loading", f"in {stage}{done}{behind}")


def _why_unknown(fold: Fold) -> str:
    if not fold.lines.read:
        return "the log is empty so far"
    if fold.backend is None:
        return "no line is from a known engine; name it with --backend"
    return "the log shows no start and no request yet"
