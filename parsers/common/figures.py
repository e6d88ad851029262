"""Checks on the numbers in a request's record."""

from parsers.formats.errors import BrokenRecordError
from parsers.patterns import regex

_NUMBER = regex(r"\d{1,15}(?:\.\d{1,30})?")


def plausible(value: object, scale: float = 1.0) -> float | None:
    """None for what is not a number, since engines leave timings out or null."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):  # as a log shipper may rewrite it
        value = float(value)
    if not isinstance(value, int | float) or isinstance(value, bool) or value < 0:
        return None
    if not value < 1e15:
        raise BrokenRecordError("a figure is out of range")
    return value * scale


def whole(value: object) -> int | None:
    number = plausible(value)
    return None if number is None else int(number)


def time_per_output_token(
    e2e: float | None, ttft: float | None, tokens: int | None
) -> float | None:
    if e2e is None or ttft is None or tokens is None or tokens < 2 or e2e < ttft:
        return None
    return (e2e - ttft) / (tokens - 1)
