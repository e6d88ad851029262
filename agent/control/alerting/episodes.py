"""Records what no report shows, such as a worker's silence or a model's shortage."""

from collections.abc import Iterable

from sqlalchemy import Connection

from agent.control.alerting.records import Alert
from agent.control.fleet.counts import Span
from agent.control.fleet.episodes import HEALTH, SILENCE, Episode
from agent.control.fleet.views import WorkerView
from agent.control.storage import counts, episodes, totals
from agent.schema.health import HealthState

# A worker is found to be silent only some time after its last report.
_CATCHING_UP = 120.0
# An alert before and after a review. It is None where it does not exist.
Change = tuple[Alert | None, Alert | None]


def record(connection: Connection, changes: Iterable[Change], now: float) -> None:
    changed = []
    for before, after in changes:
        old, new = _episode_of(before), _episode_of(after)
        if old and not (new and (new.source, new.began) == (old.source, old.began)):
            old.ended = now
            changed.append(old)
        if new:
            changed.append(new)
    for episode in changed:
        if not episode.subject.worker and episode.ended:
            episode.lost = totals.lost(connection, episode.subject.model, episode.began, now, now)
    episodes.store(connection, changed)


def record_downtime(connection: Connection, workers: Iterable[WorkerView], now: float) -> None:
    """Count against their models' availability the workers that should report and do not."""
    missing = [
        Span(worker.digest.model or "", max(worker.last_seen, now - _CATCHING_UP), now, False)
        for worker in workers
        if worker.has_stopped_reporting and not worker.awaited and HEALTH in worker.troubles
    ]
    counts.add(connection, missing, now)


def _episode_of(alert: Alert | None) -> Episode | None:
    """Return the episode that an alert keeps open. A worker's own reports record its health."""
    if alert is None or alert.cleared:
        return None
    trouble = alert.trouble
    if trouble.state == HealthState.SILENT:
        began = trouble.since or alert.opened
        return Episode(source=SILENCE, subject=alert.subject, trouble=trouble, began=began)
    # A model's trouble that ends before it is sent was a short peak.
    if alert.topic == HEALTH or not (alert.worker or alert.notified):
        return None
    return Episode(source=alert.topic, subject=alert.subject, trouble=trouble, began=alert.opened)
