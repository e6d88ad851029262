"""Puts together the verdicts that the Fleet page and `enginewatch fleet` share."""

from collections.abc import Sequence

from sqlalchemy import Connection

from agent.control.alerting import alerts
from agent.control.fleet.groups import by_cause, open_cases
from agent.control.fleet.survey import Survey
from agent.control.fleet.verdicts import Verdicts, WorkerVerdict
from agent.control.fleet.views import WorkerView, by_urgency


def of_fleet(connection: Connection, survey: Survey) -> Verdicts:
    views = survey.views
    models = survey.named(None)
    cases = open_cases(views)
    shortages = [
        each.case for each in alerts.of_models(connection) if each.notified and not each.cleared
    ]
    gone = sum(model.gone for model in models)
    return Verdicts(
        time=survey.time,
        serving=sum(worker.is_serving for worker in views),
        present=len(views) - gone,
        gone=gone,
        silent=sum(each.is_gone and not (each.is_stopped or each.awaited) for each in views),
        awaited=sum(model.awaited for model in models),
        need_action=len({case.subject.worker for case in cases}),
        slow=len(survey.slow),
        short_models=len(survey.shortages),
        problems=by_cause([*cases, *shortages]),
        models=models,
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
