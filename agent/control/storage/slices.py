"""Stores the slices of traffic that workers report, for as long as a rollout looks back."""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from sqlalchemy import Connection, delete, select

from agent.control.fleet.builds import Build
from agent.control.storage.database import as_json
from agent.control.storage.schema import slices
from agent.schema.report import Report
from agent.schema.slices import Slice

KEPT = 2 * 3600


class Batch(msgspec.Struct, array_like=True, gc=False):
    """The slices of one report."""

    build: Build
    # What must be added to the worker's times to get the server's.
    offset: float
    slices: list[Slice]


_decode = msgspec.json.Decoder(Batch).decode


def row_of(report: Report, build: Build, sent: float) -> dict[str, Any]:
    batch = Batch(build, round(sent - report.time, 2), report.slices)
    return {"worker": report.worker, "time": sent, "batch": as_json(batch)}


def since(
    connection: Connection, workers: Collection[str], time: float
) -> Iterator[tuple[str, Batch]]:
    """Return the workers' ids with the batches that they have sent since then, oldest first."""
    # Written so that the index on `time` is not chosen over the primary key.
    is_wanted = (slices.c.worker.in_(workers), slices.c.time + 0 >= time)
    query = select(*slices.c["worker", "batch"]).where(*is_wanted)
    rows = connection.execute(query.order_by(slices.c.worker, slices.c.time))
    return ((worker, _decode(batch)) for worker, batch in rows)


def prune(connection: Connection, now: float) -> None:
    connection.execute(delete(slices).where(slices.c.time < now - KEPT))
