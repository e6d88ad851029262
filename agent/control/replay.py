"""Fills a database as a server would have, had it taken these reports at their own times."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Engine

from agent.control.alerting import alerts
from agent.control.context import ServerSettings
from agent.control.storage import counts, demand, ingest, rollups
from agent.control.surveyor import Surveyor
from agent.schema.report import Report


def replay(database: Engine, moments: Iterable[tuple[float, Sequence[Report]]]) -> None:
    """Take each moment's reports, the oldest first. Nothing is sent to a receiver."""
    surveyor, settings = Surveyor(), ServerSettings()
    rules = alerts.Rules(settings.alert_wait, set(), settings.retire_after, settings.base_url)
    now = 0.0
    with database.begin() as connection:
        for now, reports in moments:
            ingest.add(connection, [ingest.Batch(list(reports), now)], now)
            alerts.review(connection, rules, surveyor.take(connection, now), now)
            demand.store(connection, surveyor.demand_since(now))
        for piece in (counts.sum_an_hour, rollups.advance):
            while piece(connection, now):
                pass
