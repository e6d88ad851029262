"""The problems that the server finds, and the causes by which it groups them.

A cause is a stored key. It is the name of a state or of a kind of error, and then any detail.
"""

import re

import msgspec

from agent.control.fleet.bounds import MAX_TEXT
from agent.schema.health import HealthState
from agent.schema.problems import Problem


class Trouble(Problem, omit_defaults=True, kw_only=True, gc=False):
    """A problem that can raise an alert. Its id is its cause, which other workers may share."""

    id: str = msgspec.field(default="", name="cause")
    text: str = msgspec.field(default="", name="reason")
    hint: str | None = None  # type: ignore[assignment]
    since: float | None = None
    state: str
    kind: str | None = None
    evidence: list[str] = []
    # It was already so when the sidecar first looked.
    began_earlier: bool = False

    @property
    def incident_cause(self) -> str:
        """A degraded or silent spell is one incident, although its cause may become known later."""
        return self.state if self.state in (HealthState.DEGRADED, HealthState.SILENT) else self.id


def cause_of(kind: str, message: str, rule: str | None) -> str:
    """Return a fault's cause: its rule, or else its message without sizes and addresses."""
    if rule:
        return f"{kind[:32]} by {rule[:100]}"
    general = re.sub(r"(?:0x[0-9a-f]+|[0-9][0-9.,]*)(?: ?[KMG]i?B)?", "#", message[:MAX_TEXT])
    return f"{kind[:32]}: {general[:80]}"


def name_in(cause: str) -> str:
    """Return the state or the kind of error of a cause that was stored without either."""
    return cause.partition(" ")[0].removesuffix(":")
