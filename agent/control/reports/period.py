"""Reads the period of a report as people write it."""

import math
import re
from datetime import UTC, datetime

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
# Such as "1h30m".
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhdwy])")
# Such as "2026-11".
_MONTH = re.compile(r"[0-9]{4}-[0-9]{2}")
# Such as "1798761600". Fewer digits could be a year, or a date without its hyphens.
_UNIX_TIME = re.compile(r"0|[0-9]{9,11}(?:\.[0-9]*)?")
_USUAL = "24h"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "12h". A bare number is seconds."""
    with_unit = f"{text}s" if text.replace(".", "", 1).isdecimal() else text
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(with_unit))
    if _PART.sub("", with_unit) or not 0 < seconds < math.inf:
        raise ValueError(f"{text!r} is not a duration such as 30m, 12h or 7d.")
    return seconds


def parse_time(text: str, now: float) -> float:
    """Return the Unix time that a text names. A date or a time without an offset is in UTC."""
    if text == "now":
        return now
    if _UNIX_TIME.fullmatch(text):
        return float(text)
    try:
        moment = datetime.fromisoformat(f"{text}-01" if _MONTH.fullmatch(text) else text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a time such as 2026-11-30, 2026-11-30T22:00, "
            "2026-11-30T22:00+01:00 or a Unix time."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def period_of(
    since: str | None, start: str | None, end: str | None, now: float
) -> tuple[float, float]:
    """Return the start and the end of a period. It ends now at the latest."""
    if since is not None and (start is not None or end is not None):
        raise ValueError("Give either since, or from and to.")
    if start is None and end is not None:
        raise ValueError("The period has an end (to) but no start (from).")
    if start is None:
        return max(0.0, now - parse_duration(_USUAL if since is None else since)), now
    first, last = parse_time(start, now), parse_time("now" if end is None else end, now)
    if first >= now:
        raise ValueError("The period starts in the future.")
    if first >= last:
        raise ValueError("The period must start before it ends.")
    return max(0.0, first), max(0.0, min(last, now))
