"""Takes workers out of the fleet, at an operator's request or because they are gone."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select, update

from agent.control.fleet.views import WorkerView
from agent.control.ingest import events as timeline
from agent.control.storage import commands, episodes
from agent.control.storage.database import lock, upsert
from agent.control.storage.history import event_row
from agent.control.storage.schema import events, workers

RETIRE_AFTER = 86400.0
_IF_UNCHANGED = update(workers).where(
    workers.c.id == bindparam("name"), workers.c.last_seen == bindparam("seen")
)


def retire(connection: Connection, name: str, when: float | None) -> None:
    """Retire a worker, or restore it if `when` is None. A new epoch also restores it."""
    lock(connection, "workers", [name])
    query = select(*workers.c["epoch", "retired"]).where(workers.c.id == name)
    known = connection.execute(query).first()
    commands.set_for_current_epoch(connection, name, retired=when)
    connection.execute(update(workers).where(workers.c.id == name).values(retired=when))
    if known is None or (when is None) == (known.retired is None):
        return
    if when is None:
        event = timeline.restoration(time.time(), by_operator=True)
    else:
        event = timeline.retirement(when)
        episodes.end_open(connection, [name], when)
    # No report brings these events, so their time stands in for a sequence number.
    upsert(connection, events, [event_row(event, name, known.epoch, round(1000 * event.time))])


def retire_gone(
    connection: Connection, views: Sequence[WorkerView], after: float, now: float
) -> list[WorkerView]:
    """Returns the workers that stay. The next report of one that was retired brings it back."""
    gone = {
        worker.id: worker
        for worker in views
        if now - worker.last_seen > after and worker.has_stopped_reporting and not worker.awaited
    }
    if gone:
        lock(connection, "workers", gone)
        seen = [{"name": name, "seen": each.last_seen} for name, each in gone.items()]
        connection.execute(_IF_UNCHANGED.values(retired=now), seen)
        _note_silences(connection, gone, now)
        episodes.end_open(connection, gone, now)
    return [worker for worker in views if worker.id not in gone]


def _note_silences(connection: Connection, gone: dict[str, WorkerView], now: float) -> None:
    query = select(*workers.c["id", "epoch", "sequence"]).where(workers.c.retired == now)
    rows = []
    for name, epoch, sequence in connection.execute(query).all():
        if (worker := gone.get(name)) and worker.health.state == "silent":
            event = timeline.silence(worker.digest, worker.last_seen, now, is_excused=False)
            event.text += ", and then it was retired"
            rows.append(event_row(event, name, epoch, sequence))
    upsert(connection, events, rows)
