"""Times and periods as pages, notices and files show them. Times are always in UTC."""

from collections.abc import Iterable
from datetime import UTC, datetime

from agent.render.formatting import duration


def timestamp(seconds: float) -> str:
    return f"{_moment(seconds):%Y-%m-%d %H:%M:%S} UTC"


def rfc3339(seconds: float) -> str:
    return f"{_moment(seconds):%Y-%m-%dT%H:%M:%SZ}"


def period_of(lengths: Iterable[float | None]) -> str:
    """Names the period of recent figures. Each sidecar has a window of its own."""
    known = sorted(round(each) for each in lengths if each and 0 < each < 1e9)
    ends = dict.fromkeys(map(duration, known[:1] + known[-1:]))
    return f"Last {' to '.join(ends)}" if ends else "Recent"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(max(0, seconds), UTC)
