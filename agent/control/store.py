"""All that the server knows. Each method is one transaction."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Table, delete, select
from sqlalchemy.dialects.sqlite import insert

from agent.control.database import open_database
from agent.control.records import PastIncident, Point, Worker, as_seen_now, is_silent, point_of
from agent.control.schema import epochs, history, incidents, own_tokens, workers
from agent.core.report import Report
from agent.core.status import LiveStatus

HISTORY_DAYS = 7
INCIDENT_DAYS = 90
# A report that seems older has a wrong clock.
_LONGEST_OUTAGE = 30 * 86400
_LISTED = [column for column in workers.c if column.name != "histograms"]


class Store:
    def __init__(self, path: Path) -> None:
        self._engine = open_database(path)

    def close(self) -> None:
        self._engine.dispose()

    def own_token(self, role: str) -> str:
        with self._engine.begin() as connection:
            made = insert(own_tokens).values(role=role, token=secrets.token_urlsafe(24))
            connection.execute(made.on_conflict_do_nothing())
            kept = select(own_tokens.c.token).where(own_tokens.c.role == role)
            return str(connection.execute(kept).scalar_one())

    def add(self, reports: Sequence[Report], now: float) -> None:
        with self._engine.begin() as connection:
            for report in reports:
                _add(connection, report, now)

    def workers(self, now: float, after: str = "", limit: int | None = None) -> list[Worker]:
        query = select(*_LISTED).where(workers.c.id > after).order_by(workers.c.id).limit(limit)
        with self._engine.connect() as connection:
            return [_worker(row, now) for row in connection.execute(query)]

    def worker(self, name: str, now: float) -> Worker | None:
        with self._engine.connect() as connection:
            row = connection.execute(select(*_LISTED).where(workers.c.id == name)).first()
        return _worker(row, now) if row else None

    def history(self, name: str, limit: int) -> list[Point]:
        """The latest points, oldest first."""
        query = select(history.c.point).where(history.c.worker == name)
        with self._engine.connect() as connection:
            rows = connection.scalars(query.order_by(history.c.minute.desc()).limit(limit)).all()
        return [msgspec.json.decode(row, type=Point) for row in reversed(rows)]

    def incidents(self, name: str, limit: int) -> list[PastIncident]:
        """Newest first."""
        query = select(incidents).where(incidents.c.worker == name).limit(limit)
        newest_first = query.order_by(incidents.c.time.desc(), incidents.c.number.desc())
        with self._engine.connect() as connection:
            return [_incident(row) for row in connection.execute(newest_first)]

    def prune(self, now: float) -> None:
        with self._engine.begin() as connection:
            oldest_minute = (now - HISTORY_DAYS * 86400) // 60
            connection.execute(delete(history).where(history.c.minute < oldest_minute))
            oldest_time = now - INCIDENT_DAYS * 86400
            connection.execute(delete(incidents).where(incidents.c.time < oldest_time))


def _add(connection: Connection, report: Report, now: float) -> None:
    name, epoch = report.worker, str(report.epoch)
    reached = connection.scalar(
        select(epochs.c.sequence).where(epochs.c.worker == name, epochs.c.epoch == epoch)
    )
    if reached is not None and report.sequence <= reached:
        return
    _upsert(connection, epochs, worker=name, epoch=epoch, sequence=report.sequence)
    sent = report.time if 0 <= now - report.time < _LONGEST_OUTAGE else now
    for incident in report.incidents:
        fields = msgspec.structs.asdict(incident)
        # By its age, since a box's clock may be wrong, or jump.
        age = max(0.0, report.time - (incident.time or report.time))
        fields.update(time=sent - age, evidence=_json(incident.evidence))
        _upsert(connection, incidents, worker=name, epoch=epoch, **fields)
    known = connection.execute(
        select(*workers.c["epoch", "first_seen", "last_seen", "report_interval"]).where(
            workers.c.id == name
        )
    ).first()
    # A late report of an earlier epoch is old news, unless the later epoch has gone quiet.
    is_earlier = known is not None and reached is not None and known.epoch != epoch
    if is_earlier and known and not is_silent(known.last_seen, known.report_interval, now):
        return
    _upsert(
        connection,
        workers,
        id=name,
        epoch=epoch,
        sequence=report.sequence,
        first_seen=known.first_seen if known else now,
        last_seen=now,
        report_interval=report.interval,
        status=_json(report.status),
        histograms=_json(report.histograms),
    )
    minute = int(sent // 60)
    _upsert(connection, history, worker=name, minute=minute, point=_json(point_of(report, sent)))


def _upsert(connection: Connection, table: Table, **values: object) -> None:
    keys = list(table.primary_key)
    changes = {name: value for name, value in values.items() if not table.c[name].primary_key}
    connection.execute(insert(table).values(values).on_conflict_do_update(keys, set_=changes))


def _worker(row: Row[*tuple[Any, ...]], now: float) -> Worker:
    status = msgspec.json.decode(row.status, type=LiveStatus)
    silent = is_silent(row.last_seen, row.report_interval, now)
    if silent:
        status = as_seen_now(status, now - row.last_seen)
    return Worker(row.id, row.epoch, row.sequence, row.first_seen, row.last_seen, silent, status)


def _incident(row: Row[*tuple[Any, ...]]) -> PastIncident:
    fields = {name: row._mapping[name] for name in PastIncident.__struct_fields__}
    return PastIncident(**fields | {"evidence": msgspec.json.decode(row.evidence)})


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
