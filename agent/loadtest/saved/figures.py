"""The kinds of value in other tools' files, and what becomes of them."""

import contextlib
from datetime import datetime
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from agent.loadtest.saved.result import Timing
from agent.schema.capacity import Mix
from parsers.redact import redact

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
_LARGEST = 1e15
_SMALLEST = 1e-9
_MAX_NAME = 200


def measured(value: float | None) -> float | None:
    """Return a figure above 0. The tools write 0, NaN or Infinity for one that they lack."""
    return value if value is not None and _SMALLEST < value < _LARGEST else None


def timing_of(unit: float, mean: float | None, *others: float | None) -> Timing | None:
    """Return a latency from its mean, deviation, p50, p95 and p99, in `unit` seconds."""
    if mean is None or not measured(mean):
        return None
    stddev, p50, p95, p99 = (
        unit * value if value and measured(value) else None for value in others
    )
    return Timing(unit * mean, stddev, p50, p95, p99)


def known(timings: dict[str, Timing | None]) -> dict[str, Timing]:
    return {name: timing for name, timing in timings.items() if timing}


def mix_of(prompt: float | None, reply: float | None, cached: float | None = None) -> Mix | None:
    """Return the mean lengths, or None if the run made no text or counted no tokens."""
    prompt, reply = measured(prompt), measured(reply)
    if not (prompt and reply):
        return None
    return Mix(prompt, reply, min(prompt, measured(cached) or 0.0))


def name_of(text: str | None) -> str | None:
    """Return a name that is safe to show: short, with no secret and no control character."""
    return redact(text or "", _MAX_NAME) or None


def host_of(url: str | None) -> str | None:
    """Return only the host, since a URL may hold a password or a key."""
    try:
        return name_of(urlsplit(url if url and "//" in url else f"//{url or ''}").hostname)
    except ValueError:
        return None


def written_time_of(text: str | None) -> str | None:
    """Return a time such as 20260129-101302 or 2026-01-29T10:13:02.5 in one spelling."""
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text or "")
        return f"{moment:%Y-%m-%d %H:%M:%S} {moment.tzname() or 'local time'}"
    return None
