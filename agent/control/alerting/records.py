"""An alert as the API shows it, as it is stored, and as its receivers see it."""

from typing import Literal
from urllib.parse import urlencode

import msgspec

from agent.control.fleet.groups import Case
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import Subject

Ending = Literal["recovered", "stopped", "retired"]


class Alert(msgspec.Struct):
    # Empty if the alert is a model's.
    worker: str
    # health, identity or speed, or capacity-... or budget-... for a model.
    topic: str
    opened: float
    # Since when the problem has been gone.
    cleared: float | None
    # A notice has been sent.
    notified: bool = msgspec.field(name="told")
    trouble: Trouble
    subject: Subject
    # The cause in the last notice, and when the cause last changed.
    sent_cause: str | None = None
    changed: float | None = None

    @property
    def case(self) -> Case:
        return Case(self.subject, self.trouble, self.opened, self.opened)

    def url(self, base: str) -> str:
        if self.worker:
            return f"{base}/workers/{self.worker}"
        return f"{base}/model?{urlencode({'name': self.subject.model})}"


class StoredAlert(Alert):
    """An alert with what the API does not show: a webhook's key comes from its secret URL."""

    # For each webhook's key: true if it has been sent a notice, and false if it rejected that.
    # None for an alert from before revision 0006, which went to all.
    webhooks: dict[str, bool] | None = msgspec.field(default_factory=dict)

    def is_known_to(self, webhook: str) -> bool:
        return self.notified and (self.webhooks is None or self.webhooks.get(webhook, False))


class AlertDetail(msgspec.Struct, kw_only=True):
    """What is needed to act on an alert without logging in to the worker."""

    worker: str | None
    state: str
    kind: str | None
    cause: str
    reason: str
    hint: str | None
    evidence: list[str]
    since: float
    url: str
    host: str | None
    model: str | None
    engine: str | None
    engine_version: str | None
    gpu: str | None
    labels: dict[str, str]
    # In an update of a firing alert.
    previous_cause: str | None = None
    # In a resolved notice.
    ending: Ending | None = None


def detail_of(alert: Alert, base_url: str, ending: Ending | None = None) -> AlertDetail:
    subject, trouble = alert.subject, alert.trouble
    return AlertDetail(
        worker=alert.worker or None,
        state=trouble.state,
        kind=trouble.kind,
        cause=trouble.id,
        reason=trouble.text,
        hint=trouble.hint,
        evidence=trouble.evidence,
        since=trouble.since or alert.opened,
        url=alert.url(base_url),
        host=subject.host,
        model=subject.model,
        engine=subject.engine,
        engine_version=subject.engine_version,
        gpu=subject.gpu,
        labels=subject.labels,
        previous_cause=None if ending else alert.sent_cause,
        ending=ending,
    )
