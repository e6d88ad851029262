"""Reads the latest state of workers."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, func, select

from agent.control.fleet.digest import Digest
from agent.control.fleet.twins import compare
from agent.control.fleet.views import WorkerView, view_of
from agent.control.fleet.workers import Recalibration, Worker
from agent.control.ingest.digesting import digest_of
from agent.control.storage import outages
from agent.control.storage.schema import curves, epochs, histograms, workers
from agent.schema.calibration import Run
from agent.schema.health import HealthState
from agent.schema.report import REPORT_VERSION, Report
from agent.schema.status import LiveStatus

_CURRENT = workers.join(
    epochs, and_(workers.c.id == epochs.c.worker, workers.c.epoch == epochs.c.epoch)
)
_IS_ACTIVE = workers.c.retired.is_(None)
_IS_RETIRED = workers.c.retired >= 0
_VIEW = select(
    *workers.c["id", "last_seen", "report_interval"], *epochs.c["digest", "token_revoked"]
).select_from(_CURRENT)
_NAMES_PER_QUERY = 10_000
_decode_digest = msgspec.json.Decoder(Digest).decode
_decode_status = msgspec.json.Decoder(LiveStatus).decode


def fleet(connection: Connection, now: float) -> dict[str, WorkerView]:
    """The workers that are not retired, by id."""
    views = _views(connection, now, _IS_ACTIVE, is_retired=False)
    compare(list(views.values()))
    return views


def retired(
    connection: Connection, now: float, names: Collection[str] | None = None
) -> dict[str, WorkerView]:
    """All retired workers, or those among `names`, by id."""
    if names is None:
        return _views(connection, now, _IS_RETIRED, is_retired=True)
    listed = sorted(names)
    found: dict[str, WorkerView] = {}
    for at in range(0, len(listed), _NAMES_PER_QUERY):
        # Written so that the index on `retired` is not chosen over the primary key.
        named = and_(
            workers.c.id.in_(listed[at : at + _NAMES_PER_QUERY]), workers.c.retired + 0 >= 0
        )
        found |= _views(connection, now, named, is_retired=True)
    return found


def count(connection: Connection) -> int:
    """Return the number of workers that are not retired."""
    return connection.scalar(select(func.count()).select_from(workers).where(_IS_ACTIVE)) or 0


def has_retired(connection: Connection) -> bool:
    return connection.scalar(select(workers.c.id).where(_IS_RETIRED).limit(1)) is not None


def exists(connection: Connection, name: str) -> bool:
    return connection.scalar(select(workers.c.id).where(workers.c.id == name)) is not None


def load_full(connection: Connection, views: Sequence[WorkerView]) -> list[Worker]:
    query = select(
        *workers.c["id", "epoch", "sequence", "first_seen", "status", "retired"],
        *epochs.c["recalibrate", "recalibrate_time"],
        epochs.c.retired.label("retired_by_operator"),
        curves.c.runs,
    ).select_from(_CURRENT.outerjoin(curves, curves.c.worker == workers.c.id))
    named = query.where(workers.c.id.in_([worker.id for worker in views]))
    rows = {row.id: row for row in connection.execute(named)}
    return [_worker(worker, rows[worker.id]) for worker in views if worker.id in rows]


def latencies(connection: Connection) -> dict[str, tuple[str, str]]:
    """The logged and scraped histograms, as JSON, of each worker that is not retired."""
    query = select(histograms).join(workers, workers.c.id == histograms.c.worker).where(_IS_ACTIVE)
    return {name: (logged, scraped) for name, logged, scraped in connection.execute(query).all()}


def _views(
    connection: Connection, now: float, condition: ColumnElement[bool], *, is_retired: bool
) -> dict[str, WorkerView]:
    outage, views = outages.latest(connection), {}
    for name, last_seen, interval, stored, revoked in connection.execute(
        _VIEW.where(condition)
    ).all():
        digest = _decode_digest(stored) if stored else _first_digest(connection, name, last_seen)
        views[name] = view_of(name, last_seen, interval, is_retired, digest, revoked, outage, now)
    return dict(sorted(views.items()))


def _first_digest(connection: Connection, name: str, last_seen: float) -> Digest:
    """Return the digest of a worker that has not reported since revision 0001."""
    stored = connection.execute(select(workers.c.status).where(workers.c.id == name)).scalar_one()
    report = Report(REPORT_VERSION, name, "", 0, last_seen, _decode_status(stored))
    return digest_of(report, None, last_seen)


def _worker(worker: WorkerView, row: Any) -> Worker:
    status = _decode_status(row.status)
    if status.calibration and row.runs:  # a status of revision 0001 has its own
        status.calibration.runs = msgspec.json.decode(row.runs, type=list[Run])
    if worker.has_stopped_reporting:
        status.health = worker.health
    is_pending = row.recalibrate not in (None, status.last_request)
    asked = row.recalibrate_time
    return Worker(
        id=worker.id,
        epoch=row.epoch,
        sequence=row.sequence,
        first_seen=row.first_seen,
        last_seen=worker.last_seen,
        silent=worker.silent,
        status=status,
        health_since=worker.since,
        retired=worker.retired,
        duplicate_id=worker.duplicate_id,
        recalibration_pending=is_pending,
        demand=worker.demand,
        standing=worker.standing,
        usd_per_million_tokens=worker.usd_per_million_tokens,
        goodbye=worker.digest.goodbye,
        retired_time=row.retired,
        retired_by_operator=row.retired_by_operator is not None,
        troubles=list(worker.troubles.values()),
        recalibration=_recalibration(worker, status, asked, is_pending) if asked else None,
    )


def _recalibration(
    worker: WorkerView, status: LiveStatus, asked: float, is_pending: bool
) -> Recalibration:
    if is_pending:
        return Recalibration(asked, "undelivered")
    if worker.health.state == HealthState.CALIBRATING:
        return Recalibration(asked, "running")
    if (worker.digest.calibrated or 0) > asked:
        return Recalibration(asked, "done")
    return Recalibration(asked, "not_run", status.calibration_note)
