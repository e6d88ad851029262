"""Counts faults as incidents, however many lines each one takes."""

import msgspec

from agent.core.report import Incident
from parsers.events import Certainty, Diagnosis

_EVIDENCE_LINES = 5
_UNREPORTED = 50


class _Open(msgspec.Struct):
    # The parser's key; None for a fault that was seen from outside the log.
    key: int | None
    incident: Incident
    certainty: Certainty
    settled: bool = False
    # The engine is trying again, so a further fault is not this one's consequence.
    retrying: bool = False


class Faults(msgspec.Struct):
    # Only errors whose kind is final, so no figure here ever falls.
    settled: dict[str, int] = {}
    opened: int = 0
    current: _Open | None = None
    last_fatal: Incident | None = None
    # The latest incidents that are new or changed, by number. In a flood only the totals go on.
    unreported: dict[int, Incident] = {}

    @property
    def totals(self) -> dict[str, int]:
        totals = dict(self.settled)
        if self.current is not None and not self.current.settled:
            kind = self.current.incident.kind
            totals[kind] = totals.get(kind, 0) + 1
        return totals

    def count(self, kind: str) -> None:
        self.settled[kind] = self.settled.get(kind, 0) + 1

    def add(self, key: int | None, diagnosis: Diagnosis, *, fatal: bool) -> None:
        current = self.current
        # All that follows a fatal fault is its consequence.
        follows = current is not None and current.incident.fatal and not current.retrying
        if current is None or not (follows or current.key == key):
            self.close()
            self.opened += 1
            incident = Incident(self.opened, diagnosis.kind, diagnosis.message, diagnosis.hint)
            current = self.current = _Open(key, incident, diagnosis.certainty)
        incident = current.incident
        if not current.settled:
            if diagnosis.certainty > current.certainty:
                incident.kind, incident.hint = diagnosis.kind, diagnosis.hint
                incident.message, current.certainty = diagnosis.message, diagnosis.certainty
            elif fatal and incident.kind == "server_error":
                # What looked like a failed request was the engine dying.
                incident.kind, incident.hint = diagnosis.kind, diagnosis.hint
        incident.fatal |= fatal
        if incident.fatal:
            self.last_fatal = incident
        if diagnosis.message not in incident.evidence:
            if len(incident.evidence) < _EVIDENCE_LINES:
                incident.evidence.append(diagnosis.message)
            elif diagnosis.message == incident.message:
                incident.evidence[-1] = diagnosis.message
        if current.certainty == Certainty.CAUSE:
            self.settle()
        self.unreported[incident.number] = incident
        if len(self.unreported) > _UNREPORTED:
            del self.unreported[min(self.unreported)]

    def retry(self) -> None:
        self.settle()
        if self.current is not None:
            self.current.retrying = True

    def settle(self) -> None:
        if self.current is not None and not self.current.settled:
            self.current.settled = True
            self.count(self.current.incident.kind)

    def close(self) -> None:
        self.settle()
        self.current = None
