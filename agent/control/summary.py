"""Puts together the verdicts that the Fleet page and `enginewatch fleet` share."""

from collections.abc import Sequence

from sqlalchemy import Connection

from agent.control import overview
from agent.control.alerting import alerts
from agent.control.fleet.groups import by_cause, open_cases
from agent.control.fleet.verdicts import Verdicts, WorkerVerdict
from agent.control.fleet.views import WorkerView, by_urgency


def of_fleet(connection: Connection, views: Sequence[WorkerView], now: float) -> Verdicts:
    cases = open_cases(views)
    shortages = [
        each.case for each in alerts.of_models(connection) if each.notified and not each.cleared
    ]
    gone = sum(worker.is_gone for worker in views)
    return Verdicts(
        time=now,
        serving=sum(worker.is_serving for worker in views),
        present=len(views) - gone,
        gone=gone,
        need_action=len({case.subject.worker for case in cases if case.trouble.state != "slow"}),
        slow=sum(case.trouble.state == "slow" for case in cases),
        problems=by_cause([*cases, *shortages]),
        models=overview.describe_models(connection, views, latencies=()),
    )


def of_workers(views: Sequence[WorkerView]) -> list[WorkerVerdict]:
    return [
        WorkerVerdict(
            id=worker.id,
            state=(verdict := worker.verdict).state,
            reason=verdict.reason,
            model=worker.digest.model,
            recent=worker.recent,
            load=worker.load,
            findings=worker.findings,
            last_seen=worker.last_seen,
        )
        for worker in by_urgency(views)
    ]
