"""What the API and the pages say about a worker."""

import msgspec

from agent.core.report import Incident, Report
from agent.core.status import CurrentLoad, Health, LiveStatus, Requests
from agent.core.wording import duration

# A sidecar ends with an engine that it started, and that last word is worth more than "silent".
_FINAL_STATES = ("failed", "crash_looping", "stopped")


class Worker(msgspec.Struct):
    id: str
    epoch: str
    sequence: int
    first_seen: float
    last_seen: float
    silent: bool
    status: LiveStatus


class Point(msgspec.Struct):
    """Totals are cumulative within an epoch."""

    time: float
    epoch: str
    phase: str
    health: str
    requests: Requests
    load: CurrentLoad
    errors: dict[str, int]


class PastIncident(Incident):
    epoch: str = ""


def is_silent(last_seen: float, interval: float, now: float) -> bool:
    """Three reports are missing. The extra time covers a retry."""
    return now - last_seen > 3 * interval + 2


def as_seen_now(status: LiveStatus, silent_for: float) -> LiveStatus:
    if status.health.state not in _FINAL_STATES:
        reason = f"no report for {duration(round(silent_for))}; it was {status.health.state}"
        status.health = Health("silent", reason)
    return status


def point_of(report: Report, time: float) -> Point:
    status = report.status
    return Point(
        time=time,
        epoch=str(report.epoch),
        phase=status.phase,
        health=status.health.state,
        requests=status.requests,
        load=status.load,
        errors=status.errors,
    )
