"""Every fault in a log, for `inspect`."""

from typing import Any, NamedTuple

import msgspec

from agent.schema.status import Fault, RepeatedFault, Status
from parsers.events import Error

MAX_INCIDENTS = 50


class LoggedIncident(RepeatedFault):
    """A fault and its repeats. The line is that of the first."""

    line: int | None = None
    # Only when several files were read.
    file: str | None = None


class Inspection(Status):
    incidents: list[LoggedIncident] = []
    # How many further faults did not fit in the list.
    incidents_omitted: int = 0


class Excerpt(NamedTuple):
    incident: LoggedIncident
    # Raw log lines, by their number in the file.
    lines: dict[int, str]


def describe(error: Error) -> dict[str, Any]:
    """The fields of a `RepeatedFault`."""
    names = set(Fault.__struct_fields__) - {"evidence"}
    fields = {name: getattr(error.diagnosis, name) for name in names}
    return fields | {"evidence": list(error.evidence), "fatal": error.fatal}


class IncidentHistory:
    def __init__(self) -> None:
        self._closed: dict[tuple[str, str, bool], LoggedIncident] = {}
        # The latest fault can still be refined or withdrawn.
        self._open: Error | None = None
        # How many faults did not fit.
        self.omitted = 0

    def add(self, error: Error) -> None:
        if error.new and self._open is not None:
            self.omitted += _merge(self._closed, self._open)
        self._open = error

    def withdraw(self) -> None:
        self._open = None

    def incidents(self) -> list[LoggedIncident]:
        """In the order of their first occurrence."""
        merged = {key: msgspec.structs.replace(each) for key, each in self._closed.items()}
        if self._open is not None:
            _merge(merged, self._open, limit=MAX_INCIDENTS)
        return list(merged.values())


def _merge(
    incidents: dict[tuple[str, str, bool], LoggedIncident],
    error: Error,
    limit: int = MAX_INCIDENTS - 1,
) -> int:
    """Returns the count of an incident that made room: the oldest, and survived ones first."""
    fault = error.diagnosis
    new = LoggedIncident(**describe(error), count=0, line=fault.line)
    incidents.setdefault((fault.kind, fault.message, error.fatal), new).count += 1
    if len(incidents) <= limit:
        return 0
    return incidents.pop(min(incidents, key=lambda key: incidents[key].fatal)).count
