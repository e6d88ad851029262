"""Dates reports by the server's clock, since a worker's clock may be wrong or may jump."""

from typing import NamedTuple

from agent.schema.report import Report

_MAX_OUTAGE = 30 * 86400
# A sidecar that could not reach the server waits up to this long before it tries again.
MAX_RETRY = 15.0


class Outage(NamedTuple):
    """The latest period in which the server could take no reports."""

    began: float = 0.0
    ended: float = 0.0

    def explains_silence(self, last_seen: float, interval: float, now: float) -> bool:
        """The worker was reporting when the outage began, and may not have retried yet."""
        return (
            last_seen < self.ended
            and not is_silent(last_seen, interval, self.began)
            and not is_silent(self.ended + MAX_RETRY, interval, now)
        )


def is_silent(last_seen: float, interval: float, now: float) -> bool:
    return now > silent_after(last_seen, interval)


def silent_after(last_seen: float, interval: float) -> float:
    """Three reports are then missing. The extra time covers a retry."""
    return last_seen + 3 * interval + 2


def server_time(report: Report, posted: float, previous: float | None, now: float) -> float:
    """The time of a report by the server's clock, which is never before the `previous` report's.

    `posted` is the time of the post by the worker's clock, so it gives the report's age.
    """
    sent = round(now - (posted - report.time), 6)
    if not now - _MAX_OUTAGE < sent < now:
        return now
    return max(sent, previous) if previous else sent
