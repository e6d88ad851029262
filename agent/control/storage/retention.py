"""Drops what is too old to keep."""

from sqlalchemy import Connection, delete, select

from agent.control.storage import counts, slices
from agent.control.storage.database import lock
from agent.control.storage.rollups import LONG_STEP, MINUTE
from agent.control.storage.schema import (
    curves,
    demand,
    episodes,
    epochs,
    events,
    histograms,
    history,
    incidents,
    rollups,
    silences,
    statuses,
    workers,
)

HISTORY_DAYS = 7.0
ROLLUP_DAYS = 35
INCIDENT_DAYS = 90
_DAY = 86400


def prune(connection: Connection, now: float, history_days: float = HISTORY_DAYS) -> None:
    lock(connection, "prune")
    oldest_point, oldest_incident = now - history_days * _DAY, now - INCIDENT_DAYS * _DAY
    oldest_rollup = now - max(ROLLUP_DAYS, history_days) * _DAY
    gone = select(workers.c.id).where(
        workers.c.retired < oldest_incident, workers.c.last_seen < oldest_incident
    )
    names = connection.scalars(gone.limit(1000)).all()
    for statement in (
        delete(history).where(history.c.minute < int(oldest_point // 60)),
        delete(rollups).where(rollups.c.step == MINUTE, rollups.c.start < int(oldest_point)),
        delete(rollups).where(rollups.c.step == LONG_STEP, rollups.c.start < int(oldest_rollup)),
        delete(demand).where(demand.c.start < int(oldest_rollup)),
        delete(incidents).where(incidents.c.last_time < oldest_incident),
        delete(events).where(events.c.time < oldest_incident),
        delete(episodes).where(episodes.c.ended < now - counts.HOURS_KEPT),
        delete(episodes).where(episodes.c.ended < oldest_incident, episodes.c.is_minor),
        delete(silences).where(silences.c.until < now),
        delete(workers).where(workers.c.id.in_(names)),
        delete(statuses).where(statuses.c.worker.in_(names)),
        delete(curves).where(curves.c.worker.in_(names)),
        delete(histograms).where(histograms.c.worker.in_(names)),
        delete(epochs).where(epochs.c.worker.in_(names)),
    ):
        connection.execute(statement)
    counts.prune(connection, now)
    slices.prune(connection, now)
