"""Takes in many sidecars' reports in one transaction, with a few statements in all."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Table, and_, bindparam, select, update

from agent.control.fleet import figures
from agent.control.fleet.clock import Outage, is_silent, server_time, silent_after
from agent.control.fleet.digest import Digest
from agent.control.fleet.history import Event, Point
from agent.control.ingest import events as timeline
from agent.control.ingest.digesting import carry_over_history, digest_of
from agent.control.storage import blobs, commands, outages, rollups, tokens
from agent.control.storage.bookkeeping import Books
from agent.control.storage.database import as_json, lock, storable, upsert
from agent.control.storage.history import event_row, incident_row
from agent.control.storage.schema import (
    curves,
    epochs,
    events,
    histograms,
    history,
    incidents,
    workers,
)
from agent.schema.health import HealthState
from agent.schema.report import Command, Receipt, Report
from parsers.events import Load

_LATE_INCIDENT = 60.0
_LATE_REPORTS = 32
_KNOWN = (
    select(
        *epochs.c["worker", "epoch", "sequence", "digest", "recalibrate", "retired"],
        *workers.c["sequence", "last_seen", "report_interval"],
    )
    .outerjoin(workers, and_(workers.c.id == epochs.c.worker, workers.c.epoch == epochs.c.epoch))
    .where(epochs.c.worker.in_(bindparam("names", expanding=True)))
)
_decode_digest = msgspec.json.Decoder(Digest).decode


class Batch(NamedTuple):
    reports: list[Report]
    # When it was sent, by the worker's clock.
    time: float
    # Of a token for one worker, which may have been revoked.
    token_hash: str | None = None
    # The JSON of the last report's status, if it is at hand.
    last_status: msgspec.Raw | None = None


@dataclass(slots=True)
class _Epoch:
    name: str
    sequence: int = -1
    digest: Digest | None = None
    recalibrate: str | None = None
    # When an operator retired it.
    retired: float | None = None


@dataclass(slots=True)
class _Known:
    epochs: dict[str, _Epoch] = field(default_factory=dict)
    # The one that is shown.
    current: _Epoch | None = None
    shown_sequence: int = 0
    last_seen: float = 0.0
    interval: float = 0.0

    def is_silent(self, now: float) -> bool:
        return self.current is not None and is_silent(self.last_seen, self.interval, now)


def add(connection: Connection, batches: Sequence[Batch], now: float) -> list[Receipt | None]:
    """For each batch, what its workers are told; None if its token has been revoked."""
    names = {report.worker for batch in batches for report in batch.reports}
    lock(connection, "workers", names)
    revoked = tokens.use(connection, {each.token_hash for each in batches if each.token_hash}, now)
    is_paused = commands.is_calibration_paused(connection)
    intake = _Intake(
        _load(connection, names), functools.cache(lambda: outages.latest(connection)), now
    )
    answers: list[Receipt | None] = []
    for batch in batches:
        if batch.token_hash in revoked:
            answers.append(None)
            continue
        for report in batch.reports:
            is_last = report is batch.reports[-1]
            intake.take(report, batch.time, batch.last_status if is_last else None)
        latest = {report.worker: report for report in batch.reports}.values()
        requests = [each for report in latest for each in intake.requests(report, is_paused)]
        runs = {report.worker: intake.stored_runs(report) for report in latest}
        answers.append(Receipt(len(batch.reports), [], requests, runs))
    intake.write(connection)
    return answers


def _load(connection: Connection, names: set[str]) -> dict[str, _Known]:
    known = {name: _Known() for name in names}
    rows = connection.execute(_KNOWN, {"names": list(names)})
    for name, epoch, sequence, digest, recalibrate, retired, shown, last_seen, interval in rows:
        worker, decoded = known[name], _decode_digest(digest) if digest else None
        worker.epochs[epoch] = _Epoch(epoch, sequence, decoded, recalibrate, retired)
        if last_seen is not None:
            worker.current, worker.shown_sequence = worker.epochs[epoch], shown
            worker.last_seen, worker.interval = last_seen, interval
    return known


class _Intake:
    def __init__(self, known: dict[str, _Known], outage: Callable[[], Outage], now: float) -> None:
        self._known, self._outage, self._now = known, outage, now
        self._changed: dict[tuple[str, str], _Epoch] = {}
        self._latest: dict[str, tuple[Report, msgspec.Raw | None]] = {}
        self._minutes: set[int] = set()
        self._rivalled: set[str] = set()
        self._books = Books(now)
        # By primary key, since one statement may change a row only once.
        self._rows: dict[Table, dict[object, dict[str, Any]]] = {
            curves: {},
            histograms: {},
            history: {},
            incidents: {},
            events: {},
        }

    def take(self, report: Report, posted: float, status_json: msgspec.Raw | None) -> None:
        name, now, known = report.worker, self._now, self._known[report.worker]
        epoch_name = _epoch_of(report)
        epoch = known.epochs.setdefault(epoch_name, _Epoch(epoch_name))
        if report.sequence <= epoch.sequence:
            if epoch.digest and _is_from_a_clone(report, epoch.digest):
                epoch.digest.rival_seen, self._changed[name, epoch.name] = now, epoch
                self._rivalled.add(name)
            return
        is_new, epoch.sequence = epoch.sequence < 0, report.sequence
        self._changed[name, epoch.name] = epoch
        previous = epoch.digest.sent if epoch.digest else None
        sent = server_time(report, posted, previous, now)
        if report.incidents:
            self._add_incidents(report, sent, previous)
        current, after_gap = known.current, known.is_silent(now)
        # An earlier epoch is old news or another worker, unless the later one has gone quiet.
        if current and current is not epoch and not (is_new or after_gap):
            self._note_rival(report, current)
            return
        if after_gap:
            self._add_silence(name, known)
        before, shown = epoch.digest, current.digest if current else None
        digest = epoch.digest = digest_of(report, before, sent)
        if current and current is not epoch:
            carry_over_history(shown or Digest(), digest)
            # Its digest is dropped, so that a report does not read those of all earlier epochs.
            current.digest, self._changed[name, current.name] = None, current
        was_retired = current is not None and current.retired is not None
        self._books.take(
            report, digest, shown, is_same_epoch=current is epoch, was_retired=was_retired
        )
        for table, row in blobs.changed_rows(report, digest, shown if current is epoch else None):
            self._rows[table][name] = row
        known.current, known.shown_sequence = epoch, report.sequence
        known.last_seen, known.interval = now, report.interval
        self._latest[name] = report, status_json
        if _is_point_due(report, digest, before):
            self._add_point(report, digest, sent)
        # A minute that has not ended is marked once by each worker, to spare most commits a write.
        if before is None or digest.minute != before.minute or sent // 60 < now // 60:
            self._minutes.add(int(sent // 60))
        earlier = before or Digest()
        for event in timeline.news(report.status, earlier, digest, after_gap):
            self._add_event(event, name, epoch.name, report.sequence)
        if revised := timeline.follow_spell(report, earlier, digest):
            sequence, event = revised
            self._add_event(event, name, epoch.name, sequence)

    def requests(self, report: Report, is_paused: bool) -> Iterator[Command]:
        epoch = self._known[report.worker].epochs[_epoch_of(report)]
        if is_paused or epoch.retired is not None:
            yield Command("pause_calibration", report.worker)
        if epoch.recalibrate and epoch.recalibrate != report.status.last_request:
            yield Command(commands.kind_of(epoch.recalibrate), report.worker, epoch.recalibrate)

    def stored_runs(self, report: Report) -> int | None:
        digest = self._known[report.worker].epochs[_epoch_of(report)].digest
        return digest.curve if digest else None

    def write(self, connection: Connection) -> None:
        changed = [
            {
                "worker": name,
                "epoch": epoch.name,
                "sequence": epoch.sequence,
                "digest": epoch.digest and as_json(epoch.digest),
            }
            for (name, _), epoch in self._changed.items()
        ]
        upsert(connection, epochs, changed)
        latest = [
            {
                "id": name,
                "epoch": _epoch_of(report),
                "sequence": report.sequence,
                "first_seen": self._now,
                "last_seen": self._now,
                "report_interval": report.interval,
                "status": blobs.stored_status(report, status_json),
                # This brings back a worker that was retired for being gone.
                "retired": self._known[name].epochs[_epoch_of(report)].retired,
                "due": _due(self._known[name]),
            }
            for name, (report, status_json) in self._latest.items()
        ]
        upsert(connection, workers, latest, keep=("first_seen",))
        if rivalled := self._rivalled - self._latest.keys():
            connection.execute(update(workers).where(workers.c.id.in_(rivalled)).values(due=0))
        for table, rows in self._rows.items():
            upsert(
                connection, table, list(rows.values()), keep=("time",) if table is incidents else ()
            )
        rollups.mark_changed(connection, self._minutes)
        self._books.write(connection)

    def _note_rival(self, report: Report, current: _Epoch) -> None:
        if (digest := current.digest) is None:
            return
        digest.rival_reports += 1
        # A report that was merely late is older than the new epoch, and few follow it.
        if report.time > digest.began or digest.rival_reports > _LATE_REPORTS:
            digest.rival_seen = self._now
            self._rivalled.add(report.worker)
        self._changed[report.worker, current.name] = current

    def _add_incidents(self, report: Report, sent: float, previous: float | None) -> None:
        name, epoch = report.worker, _epoch_of(report)
        for incident in report.incidents:
            # A new incident is no older than the report before, whatever the worker's clock did.
            age = max(0.0, report.time - (incident.time or report.time))
            first = max(sent - age, previous - _LATE_INCIDENT if previous else 0)
            key = (name, epoch, incident.number)
            first = self._rows[incidents].get(key, {}).get("time", first)
            latest = sent if incident.count > 1 else first
            self._rows[incidents][key] = incident_row(incident, name, epoch, first, latest)

    def _add_event(self, event: Event, name: str, epoch: str, sequence: int) -> None:
        self._rows[events][name, epoch, sequence, event.kind] = event_row(
            event, name, epoch, sequence
        )

    def _add_silence(self, name: str, known: _Known) -> None:
        if known.current and (last := known.current.digest) and not last.goodbye:
            seen, now = known.last_seen, self._now
            is_excused = self._outage().explains_silence(seen, known.interval, now)
            event = timeline.silence(last, seen, now, is_excused=is_excused)
            # Under the last report before it, where a retirement has put the same event.
            self._add_event(event, name, known.current.name, known.shown_sequence)

    def _add_point(self, report: Report, digest: Digest, sent: float) -> None:
        status, minute = report.status, int(sent // 60)
        errors = None
        if digest.errors is not None and digest.earlier_errors is not None:
            errors = max(0, digest.errors - digest.earlier_errors)
        point = Point(
            time=sent,
            epoch=_epoch_of(report),
            phase=status.phase,
            health=digest.health.state,
            requests=status.requests,
            load=Load() if digest.load_is_calibration else digest.load,
            errors=status.errors,
            demand=digest.recent.demand if digest.recent else None,
            load_is_calibration=digest.load_is_calibration,
            model=digest.model,
            figures=figures.of_minute(status, errors),
        )
        row = {"worker": report.worker, "minute": minute, "point": as_json(point)}
        self._rows[history][report.worker, minute] = row


def _due(known: _Known) -> float | None:
    """Return the time from which a worker may have a problem, unless it reports again."""
    digest = (known.current and known.current.digest) or Digest()
    rival = digest.rival_seen
    if digest.trouble or (rival and not is_silent(rival, known.interval, known.last_seen)):
        return 0.0
    if digest.health.state == HealthState.STOPPED:
        return None
    return silent_after(known.last_seen, known.interval)


def _is_point_due(report: Report, digest: Digest, before: Digest | None) -> bool:
    """A minute's last report stands for it. Summaries before that are stored twice a minute."""
    sent = digest.sent or 0
    return (
        before is None
        or sent // 30 != (before.sent or 0) // 30
        or sent % 60 + 1.2 * report.interval >= 60
        or digest.health.state != before.health.state
        or digest.errors != before.errors
    )


def _epoch_of(report: Report) -> str:
    return storable(report.epoch)


def _is_from_a_clone(report: Report, latest: Digest) -> bool:
    """Workers made from one image share a state folder. No true repeat is newer than the latest."""
    host = report.status.host
    return report.time > latest.time and host is not None and host.name != latest.host
