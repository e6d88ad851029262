"""The episodes of which incidents are made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, and_, bindparam, func, or_, select, update

from agent.control.fleet.episodes import Episode
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import Subject
from agent.control.storage.database import as_json, storable, upsert
from agent.control.storage.schema import episodes

# A fault's repeats share a row for this long, so a period counts them to within this time.
_REPEATS_PER_ROW = 300.0
_END_OPEN = update(episodes).where(
    episodes.c.worker == bindparam("name"), episodes.c.ended.is_(None)
)
_SOURCES_PER_QUERY = 10_000
_LAST_STARTS = (
    select(*episodes.c["worker", "source"], func.max(episodes.c.began).label("began"))
    .where(episodes.c.worker == bindparam("name"))
    .where(episodes.c.source.in_(bindparam("sources", expanding=True)))
    .group_by(*episodes.c["worker", "source"])
    .subquery()
)
_LATEST = select(episodes).join(
    _LAST_STARTS, and_(*(episodes.c[column.name] == column for column in _LAST_STARTS.c))
)
_decode_trouble = msgspec.json.Decoder(Trouble).decode
_decode_subject = msgspec.json.Decoder(Subject).decode
_Key = tuple[str, str]


def store(connection: Connection, changed: Iterable[Episode]) -> None:
    """Store new episodes, and update those of the same worker, source and start.

    An episode keeps the engine's version and so on from its start, since a repair may change them.
    Its model is the latest, since a start that fails may not yet have shown the model's name.
    """
    rows: dict[object, dict[str, Any]] = {}
    for episode in changed:
        key, row = (*_key(episode), episode.began), _row(episode)
        rows[key] = row | {"subject": rows.get(key, row)["subject"]}
    upsert(connection, episodes, list(rows.values()), keep=("subject",))


def add_faults(connection: Connection, reported: Sequence[Episode]) -> None:
    """Store what the totals of these faults have gained, at the time at which they gained it."""
    if not reported:
        return
    latest = _latest(connection, reported)
    changed = []
    for fault in reported:
        episode = _with_repeats(latest.get(_key(fault)), fault)
        latest[_key(fault)] = episode
        changed.append(episode)
    store(connection, changed)


def end_open(connection: Connection, workers: Iterable[str], now: float) -> None:
    connection.execute(_END_OPEN.values(ended=now), [{"name": name} for name in workers])


def overlapping(
    connection: Connection,
    start: float,
    end: float,
    limit: int,
    model: str | None = None,
    worker: str | None = None,
) -> tuple[list[Episode], int]:
    """Return the episodes that reach into a period, and how many more did not fit the limit.

    The open and the longest are kept, and faults that the engine survived make room first.
    """
    column = episodes.c
    chosen = [
        or_(column.ended >= start, column.ended.is_(None)),
        column.began <= end,
        column["count"] > 0,
    ]
    if model is not None:
        chosen.append(column.model == storable(model))
    if worker is not None:
        chosen.append(column.worker == storable(worker))
    shortness = column.began - column.ended
    order = (column.is_minor, column.ended.is_not(None), shortness, column.began.desc())
    rows = connection.execute(select(episodes).where(*chosen).order_by(*order).limit(limit)).all()
    omitted = 0
    if len(rows) == limit:
        omitted = connection.execute(select(func.count()).where(*chosen)).scalar_one() - limit
    return [_episode(row) for row in rows], omitted


def _with_repeats(known: Episode | None, fault: Episode) -> Episode:
    if known is None:
        return fault
    gained = max(0, (fault.total or 0) - (known.total or 0))
    # A later line of the log may have refined the fault.
    known = replace(known, trouble=fault.trouble)
    if not gained:
        return known
    now = max(fault.ended or known.began, known.began)
    if known.count and now - known.began < _REPEATS_PER_ROW:
        return replace(known, ended=now, count=known.count + gained, total=fault.total)
    return replace(fault, began=now, ended=now, count=gained)


def _latest(connection: Connection, faults: Iterable[Episode]) -> dict[_Key, Episode]:
    by_worker = defaultdict(set)
    for worker, source in map(_key, faults):
        by_worker[worker].add(source)
    found: dict[_Key, Episode] = {}
    for worker, sources in by_worker.items():
        listed = list(sources)
        for at in range(0, len(listed), _SOURCES_PER_QUERY):
            chosen = {"name": worker, "sources": listed[at : at + _SOURCES_PER_QUERY]}
            rows = connection.execute(_LATEST, chosen)
            found |= {(worker, row.source): _episode(row) for row in rows}
    return found


def _key(episode: Episode) -> _Key:
    return episode.subject.worker, storable(episode.source)


def _row(episode: Episode) -> dict[str, Any]:
    worker, source = _key(episode)
    return {
        "worker": worker,
        "source": source,
        "began": episode.began,
        "ended": episode.ended,
        "model": episode.subject.model and storable(episode.subject.model),
        "is_minor": episode.trouble.state == "survived",
        "count": episode.count,
        "total": episode.total,
        "lost": episode.lost,
        "trouble": as_json(episode.trouble),
        "subject": as_json(episode.subject),
    }


def _episode(row: Sequence[Any]) -> Episode:
    _, source, began, ended, model, _, count, total, lost, trouble, subject = row
    return Episode(
        source=source,
        subject=replace(_decode_subject(subject), model=model),
        trouble=_decode_trouble(trouble),
        began=began,
        ended=ended,
        count=count,
        total=total,
        lost=lost,
    )
