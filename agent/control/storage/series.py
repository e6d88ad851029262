"""Reads the history of a worker or a model, and the events to mark on its charts."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, cast, func, literal, select

from agent.control.fleet.figures import Sample, Series
from agent.control.fleet.history import Event, EventKind
from agent.control.storage.database import storable
from agent.control.storage.rollups import LONG_STEP, MINUTE, Scope, decode_figures, decode_point
from agent.control.storage.schema import events, history, incidents, rollups

_DAY = 86400
# Events that lie closer together than this share of the period get one mark.
_MARK_WIDTH = 1 / 60
_MAX_MARKED_WORKERS = 10_000


def read(
    connection: Connection, scope: Scope, name: str, seconds: float, now: float, history_days: float
) -> Series:
    """The last `seconds`, oldest first: by the minute for up to a day, and else by 15 minutes."""
    step = MINUTE if seconds <= min(1, history_days) * _DAY else LONG_STEP
    first = int((now - seconds) // step * step)
    if (scope, step) == ("worker", MINUTE):
        minutes = select(*history.c["minute", "point"]).where(
            history.c.worker == name, history.c.minute >= first // MINUTE
        )
        rows = connection.execute(minutes.order_by(history.c.minute))
        return Series(
            step, [Sample(at * MINUTE, decode_point(row).known_figures) for at, row in rows]
        )
    query = select(*rollups.c["start", "figures"]).where(
        rollups.c.scope == scope,
        rollups.c.name == storable(name),
        rollups.c.step == step,
        rollups.c.start >= first,
    )
    rows = connection.execute(query.order_by(rollups.c.start))
    return Series(step, [Sample(at, decode_figures(row)) for at, row in rows])


def marks(connection: Connection, names: Sequence[str], seconds: float, now: float) -> list[Event]:
    """The starts, incidents and findings of these workers in the last `seconds`."""
    sources: Sequence[tuple[EventKind, Table, ColumnElement[str], ColumnElement[bool]]] = (
        ("start", events, events.c.text, events.c.kind == "start"),
        ("finding", events, events.c.text, events.c.kind == "finding"),
        (
            "incident",
            incidents,
            incidents.c.kind + ": " + incidents.c.message,
            ~incidents.c.historical,
        ),
    )
    found = []
    for kind, table, text, condition in sources:
        if len(names) > 1:
            text = table.c.worker + literal(": ") + text
        slot = cast(table.c.time / (seconds * _MARK_WIDTH), BigInteger).label("slot")
        query = select(slot, func.min(table.c.time), func.min(text), func.count()).where(
            condition,
            table.c.time >= now - seconds,
            table.c.worker.in_(names[:_MAX_MARKED_WORKERS]),
        )
        for _, time, sample, count in connection.execute(query.group_by("slot")):
            found.append(
                Event(time, kind, f"{sample} (and {count - 1:,} more)" if count > 1 else sample)
            )
    return found
