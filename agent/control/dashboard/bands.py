"""The incidents, findings and starts that charts show as bands."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from agent.control.dashboard.periods import Period
from agent.control.fleet.views import WorkerView
from agent.control.incidents import listing
from agent.control.incidents.records import FleetIncident
from agent.control.storage import series
from agent.control.storage.series import Grid
from agent.render.time_charts import Band

_MAX_OF_A_KIND = 100
_MAX_EPISODES = 500


def incidents_in(
    connection: Connection,
    period: Period,
    now: float,
    model: str | None = None,
    worker: str | None = None,
) -> list[FleetIncident]:
    """Return the latest incidents of a period, in a time that does not grow with the fleet."""
    start, end, _ = period
    found = listing.between(
        connection, start, end, now, model=model, worker=worker, limit=_MAX_EPISODES
    )
    return [_in_part(each) for each in found.incidents] if found.omitted else found.incidents


def _in_part(incident: FleetIncident) -> FleetIncident:
    """Return an incident of which some workers may not have been read."""
    summary = f"At least {incident.summary}" if len(incident.workers) > 1 else incident.summary
    return replace(incident, summary=summary, lost_requests=None)


def of_incident(incident: FleetIncident, now: float) -> Band:
    text = f"{incident.summary} ({incident.lasted}): {incident.reason}"
    return Band("incident", incident.start, incident.end or now, text)


def of_incidents(incidents: Sequence[FleetIncident], now: float) -> list[Band]:
    return [of_incident(incident, now) for incident in incidents[:_MAX_OF_A_KIND]]


def of_workers(
    connection: Connection, workers: Sequence[WorkerView], grid: Grid, now: float
) -> list[Band]:
    """Return the findings of these workers, both past and present, and their engines' starts."""

    def finding(worker: str, start: float, end: float, text: str) -> Band:
        return Band("finding", start, end, f"{worker}: {text}" if len(workers) > 1 else text)

    names = [worker.id for worker in workers]
    present = [
        finding(worker.id, each.since or now, now, each.text)
        for worker in workers
        for each in worker.findings
    ]
    past = [finding(*each) for each in series.past_findings(connection, names, grid)]
    starts = series.starts(connection, names, grid)
    return [
        *(present + past)[:_MAX_OF_A_KIND],
        *(Band("start", each.time, each.time, each.text) for each in starts),
    ]
