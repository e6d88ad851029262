"""Reads a table's counts and times, however its locale spells them.

One spelling must read a whole column. If two do and they disagree, the cell is refused.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from dateutil import parser as dates

from agent.errors import UsageError
from agent.loadtest.workloads.samples import MAX_TOKENS

_Spelling = Callable[[str], float]
# 1,234.5 and 1 234.5, or with the marks swapped 1.234,5
_NUMBER = (
    r"\+?(?:[1-9]\d{{0,2}}(?:[{group}'\u2019\s]\d{{3}})+(?:[{mark}]\d*)?"
    r"|\d*(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?)"
)
_NUMBERS = {
    ".": re.compile(_NUMBER.format(group=",", mark=".")),
    ",": re.compile(_NUMBER.format(group=".", mark=",")),
}
# 18:15:46 within a date. A spreadsheet may drop the seconds (18:15) or the hour (15:46.7).
_TO_THE_SECOND = re.compile(r"\d[:.]\d\d[:.]\d\d(?!\d)(?![-./]\d\d\d\d\s)|T\d{6}")
# Days since 1900, as a spreadsheet stores a date.
_SERIAL_DAYS = range(20_000, 80_000)
# Read as seconds, rows this close would be over a thousand requests a second.
_MAX_GAP_OF_DAYS = 0.001


class Cell(NamedTuple):
    # The file and line, for an error.
    where: str
    title: str
    text: str

    def refused(self, why: str) -> UsageError:
        shown = repr(self.text[:40]) if self.text else "empty"
        return UsageError(f"{self.where}: {self.title} is {shown}{why}")


def counts(cells: Sequence[Cell]) -> list[int]:
    """1,234 and 1.234 are both 1234, since a count has no fraction. 512.000 is ambiguous."""
    spellings = [partial(_count, mark) for mark in _NUMBERS]
    readings = _readings(cells, spellings, f", not a count of up to {MAX_TOKENS:,} tokens.")
    return list(map(int, _agreed(cells, readings, "Write counts as plain digits.")))


def numbers(cells: Sequence[Cell], separator: str) -> list[float]:
    """Return figures that may have a fraction, from a table with this separator."""
    try:
        readings = _readings(
            cells, [partial(_number, mark) for mark in _NUMBERS], ", not a number."
        )
    except UsageError:
        if len(cells) == 1:
            raise
        # A spreadsheet converts only the cells that it took for numbers.
        return [numbers([cell], separator)[0] for cell in cells]
    if separator == ",":
        del readings[1:]  # where commas separate cells, a point marks decimals
    return _agreed(cells, readings, "Separate cells by commas, and mark decimals with a point.")


def offsets(cells: Sequence[Cell], unit: float | None, separator: str) -> list[float]:
    """Seconds from the earliest cell. `unit` is that of a number; None for a column of dates."""
    has_dates = bool(re.search(r"\d[-:/]\d", cells[0].text))
    spellings: list[_Spelling] = [partial(_number, mark) for mark in _NUMBERS]
    if has_dates:
        spellings = [partial(_date, day_first) for day_first in (False, True)]
    advice = ". Write a number, or a date to the second such as 2023-11-16 18:15:46.68."
    readings = _readings(cells, spellings, advice)
    if separator == "," and not has_dates:
        del readings[1:]  # where commas separate cells, a point marks decimals
    # Traces are in order of time, which mostly leaves one reading.
    readings = [each for each in readings if _rises(each)] or readings
    columns = []
    for values in readings:
        first = min(values)
        scale = 1.0 if has_dates else unit or _unit_of_dates(cells[0], values)
        columns.append([round((value - first) * scale, 6) for value in values])
    advice = "Write dates as 2023-11-16. For numbers, separate cells by commas and use a point."
    return _agreed(cells, columns, advice)


def _readings(cells: Sequence[Cell], spellings: Sequence[_Spelling], why: str) -> list[list[float]]:
    """The column's values under each spelling that reads all of it."""
    attempts: list[list[float]] = []
    for read in spellings:
        attempts.append([])
        with contextlib.suppress(ValueError, OverflowError):
            for cell in cells:
                attempts[-1].append(read(cell.text))
    if (furthest := max(map(len, attempts))) < len(cells):
        raise cells[furthest].refused(why)
    return [values for values in attempts if len(values) == len(cells)]


def _agreed(cells: Sequence[Cell], readings: list[list[float]], advice: str) -> list[float]:
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise cell.refused(f", which can be read in two ways. {advice}")
    return readings[0]


def _number(mark: str, text: str) -> float:
    if not _NUMBERS[mark].fullmatch(text):
        raise ValueError(text)
    value = float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(mark, "."))
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def _count(mark: str, text: str) -> float:
    value = _number(mark, text)
    if not value.is_integer() or value > MAX_TOKENS:
        raise ValueError(text)
    return value


def _date(day_first: bool, text: str) -> float:
    if not _TO_THE_SECOND.search(text):
        raise ValueError(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = dates.parse(text, dayfirst=day_first and not text[:4].isdigit())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _unit_of_dates(first: Cell, values: Sequence[float]) -> float:
    """Return the unit of numbers in a date column: days, Unix milliseconds, or seconds."""
    if int(min(values)) not in _SERIAL_DAYS:
        return 1e-3 if min(values) > 1e11 else 1.0
    if max(values) - min(values) > _MAX_GAP_OF_DAYS * (len(values) - 1):
        raise first.refused(
            ", which can be read in two ways: as seconds or as a spreadsheet's days. "
            "Write dates such as 2023-11-16 18:15:46, or seconds that start from 0."
        )
    return 86400.0


def _rises(values: Sequence[float]) -> bool:
    return all(earlier <= later for earlier, later in itertools.pairwise(values))
