"""The point that a report gives its minute of the worker's history."""

from agent.control.fleet import figures
from agent.control.fleet.digest import Digest
from agent.control.fleet.history import Point
from agent.schema.report import Report
from agent.schema.status import LiveStatus
from parsers.events import Load


def is_due(report: Report, digest: Digest, before: Digest | None) -> bool:
    """A minute's last report stands for it. Summaries before that are stored twice a minute."""
    sent = digest.sent or 0
    return (
        before is None
        or digest.minute != before.minute
        or sent // 30 != (before.sent or 0) // 30
        or sent % 60 + 1.2 * report.interval >= 60
        or digest.health.state != before.health.state
        or digest.errors != before.errors
    )


def point_of(status: LiveStatus, digest: Digest, epoch: str) -> Point:
    errors = None
    if digest.errors is not None and digest.earlier_errors is not None:
        errors = max(0, digest.errors - digest.earlier_errors)
    return Point(
        time=digest.sent or 0,
        epoch=epoch,
        phase=status.phase,
        health=digest.health.state,
        requests=status.requests,
        load=Load() if digest.load_is_calibration else digest.load,
        errors=status.errors,
        demand=digest.recent.demand if digest.recent else None,
        load_is_calibration=digest.load_is_calibration,
        model=digest.model,
        figures=figures.of_minute(status, errors),
    )
