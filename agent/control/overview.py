"""The questions about the whole fleet that the API, the metrics and the pages share."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from agent.control.fleet.groups import Case, Group, by_cause, open_cases
from agent.control.fleet.views import WorkerView
from agent.control.storage import history, workers
from agent.schema.health import traits_of

INCIDENT_SECONDS = 86400


def incident_cases(
    connection: Connection, views: Sequence[WorkerView], since: float, now: float
) -> list[Case]:
    """What went wrong since then, also on retired workers, and the problems that still last."""
    past = list(history.occurrences(connection, since))
    known = {worker.id: worker for worker in views}
    known |= workers.retired(connection, now, {each.worker for each in past} - known.keys())
    cases = [
        case._replace(
            trouble=replace(case.trouble, id=case.trouble.incident_cause),
            # A silence is stored only when it ends, so one that lasts counts here.
            times=int(case.trouble.state == "silent"),
        )
        for case in open_cases(views)
        if traits_of(case.trouble.state).needs_action
    ]
    return cases + [
        Case(known[each.worker].subject, *each[1:]) for each in past if each.worker in known
    ]


def incident_groups(
    connection: Connection, views: Sequence[WorkerView], since: float, now: float
) -> list[Group]:
    return by_cause(incident_cases(connection, views, since, now))
