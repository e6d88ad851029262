"""One worker's or one model's part in an incident."""

import msgspec

from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import Subject

HEALTH = "health"
SILENCE = "silence"
_FAULT = "fault "


class Episode(msgspec.Struct, kw_only=True, gc=False):
    """A trouble that lasted, or the repeats of a fault in the log that came close together."""

    # What found it: the worker's health, a silence, a fault, or the topic of another alert.
    source: str
    subject: Subject
    trouble: Trouble
    began: float
    # None while it lasts.
    ended: float | None = None
    count: int = 1
    # For a fault: its count since it first happened.
    total: int | None = None
    # The requests that failed or were abandoned.
    lost: int | None = None

    @property
    def is_fault(self) -> bool:
        return self.source.startswith(_FAULT)


def fault_source(epoch: str, number: int) -> str:
    return f"{_FAULT}{number} {epoch}"
