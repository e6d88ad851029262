"""Stores each model's counts for every ten seconds, every minute and every hour.

Reports add to the two finer steps. Those rows also have a bit for each second in which any worker
was watched, and in which any served. An hour is summed from its minutes once it has ended.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from agent.control.fleet.counts import Counts, Span, Totals
from agent.control.storage.database import lock, storable, upsert
from agent.control.storage.schema import counts, hourly_counts

FINE_STEP = 10
MINUTE = 60
HOUR = 3600
_DAY = 86400
FINE_KEPT = 6 * HOUR
MINUTES_KEPT = 35 * _DAY
# Thirteen calendar months, whichever they are.
HOURS_KEPT = 400 * _DAY
PEAK_SECONDS = 300
# A span may not reach into minutes that are about to be dropped, or its hours would lose the rest.
_LONGEST_SPAN = 30 * _DAY
# An hour's last reports may still be on their way for this many seconds.
_SETTLING = 30
_COLUMNS = ("step", "start", "model", "is_summed", "watched", "served", *Counts._fields)


class Bucket(NamedTuple):
    """A model's row for ten seconds or a minute."""

    start: int
    watched: int
    served: int
    counts: Counts

    def between(self, start: int, end: int, step: int) -> Totals:
        """Return its part of a period. Its counts are spread over the seconds that were watched."""
        within = _bits(start - self.start, end - self.start, step)
        watched = (self.watched & within).bit_count()
        part = self.counts.times(watched / self.watched.bit_count())
        return Totals(part, watched, (self.served & within).bit_count())


def add(connection: Connection, spans: Iterable[Span], now: float) -> None:
    rows: dict[tuple[int, int, str], Bucket] = {}
    for (model, start, end, is_serving), total in _in_whole_seconds(spans):
        for step, oldest in ((FINE_STEP, int(now) - FINE_KEPT - MINUTE), (MINUTE, start)):
            first = max(start, oldest)
            for at in range(first - first % step, end if first < end else 0, step):
                bits = _bits(start - at, end - at, step)
                part = total.times(bits.bit_count() / (end - start))
                served = bits if is_serving else 0
                if known := rows.get((step, at, model)):
                    bits, served = bits | known.watched, served | known.served
                    part = part.plus(known.counts)
                rows[step, at, model] = Bucket(at, bits, served, part)
    if rows:
        values = [
            (step, at, model, step != MINUTE, row.watched, row.served, *row.counts)
            for (step, at, model), row in rows.items()
        ]
        lock(connection, "counts")
        connection.exec_driver_sql(_adding(connection.dialect.name), values)


def sum_an_hour(connection: Connection, now: float) -> bool:
    """Sum the latest hour that has ended and whose minutes have changed. False if there is none."""
    ended = int(now - _SETTLING) // HOUR * HOUR
    changed = select(func.max(counts.c.start)).where(~counts.c.is_summed, counts.c.start < ended)
    if (minute := connection.scalar(changed)) is None:
        return False
    lock(connection, "counts")
    hour = minute - minute % HOUR
    is_within = (~counts.c.is_summed, counts.c.start >= hour, counts.c.start < hour + HOUR)
    connection.execute(update(counts).where(*is_within).values(is_summed=True))
    rows = []
    for model, minutes in buckets(connection, MINUTE, hour - PEAK_SECONDS, hour + HOUR).items():
        own = [row.between(hour, hour + HOUR, MINUTE) for row in minutes if row.start >= hour]
        if own:
            totals = functools.reduce(Totals.plus, own)
            busiest = peak({row.start: row.counts.requests for row in minutes}, since=hour)
            figures = totals._replace(peak=busiest)._asdict()
            figures |= figures.pop("counts")._asdict()
            rows.append({"start": hour, "model": model, **figures})
    upsert(connection, hourly_counts, rows)
    return True


def unsummed_hours(connection: Connection) -> set[int]:
    hours = select(counts.c.start - counts.c.start % HOUR).where(~counts.c.is_summed).distinct()
    return set(connection.scalars(hours))


def buckets(
    connection: Connection, step: int, start: int, end: int, model: str | None = None
) -> dict[str, list[Bucket]]:
    """Return each model's rows that reach into a period, oldest first."""
    query = select(*counts.c[("model", "start", "watched", "served", *Counts._fields)]).where(
        counts.c.step == step, counts.c.start > start - step, counts.c.start < end
    )
    if model is not None:
        query = query.where(counts.c.model == storable(model))
    found = defaultdict(list)
    for name, at, watched, served, *rest in connection.execute(query.order_by(counts.c.start)):
        found[name].append(Bucket(at, watched, served, Counts._make(rest)))
    return found


def sums_since(
    connection: Connection, time: float, models: Collection[str] | None = None
) -> dict[str, Counts]:
    """Return each model's counts from the minute that this time is in."""
    query = (
        select(counts.c.model, *(func.sum(counts.c[name]) for name in Counts._fields))
        .where(counts.c.step == MINUTE, counts.c.start > int(time) - MINUTE)
        .group_by(counts.c.model)
    )
    if models is not None:
        query = query.where(counts.c.model.in_(models))
    return {model: Counts._make(sums) for model, *sums in connection.execute(query)}


def peak(requests: Mapping[int, float], since: int) -> float:
    """Return the most requests in five minutes in a row, of which the last is `since` or later."""
    return max(
        (
            sum(requests.get(last - back, 0.0) for back in range(0, PEAK_SECONDS, MINUTE))
            for last in requests
            if last >= since
        ),
        default=0.0,
    )


def prune(connection: Connection, now: float) -> None:
    lock(connection, "counts")
    # Whole hours go, and later than any reader expects them to.
    for step, kept in ((FINE_STEP, FINE_KEPT), (MINUTE, MINUTES_KEPT)):
        oldest = (int(now - kept) // HOUR - 1) * HOUR
        is_old = (counts.c.step == step, counts.c.start < oldest, counts.c.is_summed)
        connection.execute(delete(counts).where(*is_old))
    connection.execute(delete(hourly_counts).where(hourly_counts.c.start < int(now - HOURS_KEPT)))


def _in_whole_seconds(spans: Iterable[Span]) -> Iterator[tuple[tuple[str, int, int, bool], Counts]]:
    """Reports that arrive together mostly cover the same seconds, so they are summed first."""
    alike: dict[tuple[str, int, int, bool], list[Sequence[float]]] = defaultdict(list)
    for model, start, end, is_serving, gained in spans:
        alike[model, math.floor(start), math.floor(end), is_serving].append(gained)
    for (model, first, last, is_serving), parts in alike.items():
        first = max(first, last - _LONGEST_SPAN)
        total = Counts._make(map(math.fsum, zip(*parts, strict=True)))
        if last > first or any(total):
            yield (storable(model), first, max(last, first + 1), is_serving), total


def _bits(first: int, last: int, step: int) -> int:
    """Return a bit for each second from `first` up to `last`, of a row that is `step` long."""
    first, last = max(0, first), min(step, last)
    return (1 << last) - (1 << first) if first < last else 0


@functools.cache
def _adding(dialect: str) -> str:
    """SQLAlchemy would take longer over each row's values than the database takes to add them."""
    places = ", ".join(["?" if dialect == "sqlite" else "%s"] * len(_COLUMNS))
    changes = [
        "is_summed = excluded.is_summed",
        *(f"{name} = counts.{name} | excluded.{name}" for name in ("watched", "served")),
        *(f"{name} = counts.{name} + excluded.{name}" for name in Counts._fields),
    ]
    return (
        f"INSERT INTO counts ({', '.join(_COLUMNS)}) VALUES ({places}) "
        f"ON CONFLICT (step, start, model) DO UPDATE SET {', '.join(changes)}"
    )
