"""Lists the incidents of a period."""

from msgspec.structs import replace
from sqlalchemy import Connection

from agent.control.fleet.episodes import Episode
from agent.control.fleet.groups import Case, Group, by_cause
from agent.control.incidents.grouping import incident_of, together, with_crashes_joined
from agent.control.incidents.records import IncidentList
from agent.control.storage import episodes, totals

MAX_INCIDENTS = 1000
_MAX_EPISODES = 15_000
# Grouping by cause alone is quicker.
_MAX_EPISODES_BY_CAUSE = 30_000
# The requests that a model's open incident has lost so far take a query of their own.
_MAX_OPEN_OF_MODELS = 20


def between(
    connection: Connection,
    start: float,
    end: float,
    now: float,
    *,
    model: str | None = None,
    worker: str | None = None,
    limit: int = _MAX_EPISODES,
) -> IncidentList:
    """Return the incidents that reach into a period, each with its whole duration.

    At most `limit` episodes are read.
    """
    found, omitted = episodes.overlapping(connection, start, end, limit, model, worker)
    lasting = [each for each in found if each.ended is None and not each.subject.worker]
    for episode in lasting[:_MAX_OPEN_OF_MODELS]:
        episode.lost = totals.lost(connection, episode.subject.model, episode.began, now, now)
    groups = sorted(together(with_crashes_joined(found)), key=_importance, reverse=True)
    incidents = [incident_of(group, now) for group in groups[:MAX_INCIDENTS]]
    incidents.sort(key=lambda incident: -incident.start)
    return IncidentList(incidents, omitted + len(groups) - len(incidents))


def by_cause_since(connection: Connection, since: float, now: float) -> list[Group]:
    """Return one group for each cause that there has been since then, however often."""
    found, _ = episodes.overlapping(connection, since, now, _MAX_EPISODES_BY_CAUSE)
    # Of the cases of one worker, the group has the reason of the first, so that is the latest.
    latest_first = sorted(with_crashes_joined(found), key=lambda episode: -episode.began)
    return by_cause(map(_case, latest_first))


def _importance(group: list[Episode]) -> tuple[bool, bool, float]:
    is_open = any(episode.ended is None for episode in group)
    seconds = sum((episode.ended or episode.began) - episode.began for episode in group)
    return is_open, group[0].trouble.state != "survived", seconds


def _case(episode: Episode) -> Case:
    trouble = replace(episode.trouble, id=episode.trouble.incident_cause)
    if episode.ended is not None and not episode.is_fault:
        trouble.state = "fatal" if trouble.kind else "ended"
    last = episode.ended if episode.is_fault and episode.ended else episode.began
    return Case(episode.subject, trouble, episode.began, last, episode.count)
