"""Counts faults as incidents, however many lines each one takes."""

import msgspec

from agent.core.report import Incident
from parsers.events import Certainty, Diagnosis

_EVIDENCE_LINES = 5
_UNREPORTED = 50
_REPEATED_MESSAGES = 16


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
    reported_through: int = 0
    # The latest faults that the engine survived, by message, for their repeats to join.
    survived: dict[str, Incident] = {}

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
        self._mark_unreported(incident)

    def take_unreported(self) -> list[Incident]:
        incidents, self.unreported = list(self.unreported.values()), {}
        self.reported_through = self.opened
        return incidents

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
        if self.current is not None and not self.current.incident.fatal:
            self._aggregate(self.current.incident)
        self.current = None

    def _aggregate(self, incident: Incident) -> None:
        earlier = self.survived.setdefault(incident.message, incident)
        if earlier is not incident and incident.number > self.reported_through:
            earlier.count += 1
            self.unreported.pop(incident.number, None)
            self._mark_unreported(earlier)
        elif len(self.survived) > _REPEATED_MESSAGES:
            del self.survived[next(iter(self.survived))]

    def _mark_unreported(self, incident: Incident) -> None:
        self.unreported[incident.number] = incident
        if len(self.unreported) > _UNREPORTED:
            least = min(self.unreported.values(), key=importance)
            del self.unreported[least.number]


def importance(incident: Incident) -> tuple[bool, int]:
    """Where not all can be kept: the fatal ones, then the latest."""
    return incident.fatal, incident.number
