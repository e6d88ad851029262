"""What is wrong with a worker: a condition that lasts, or a fault in its engine's log."""

from typing import Annotated

import msgspec

from agent.schema.histogram import Count
from parsers.events import ErrorKind

# Bounded so that whatever decodes also fits a date.
UnixTime = Annotated[float, msgspec.Meta(ge=0, lt=1e11)]


class Problem(msgspec.Struct):
    """A condition that lasts, such as a finding or a GPU's hardware fault."""

    id: str  # The name of this kind of problem.
    text: str = ""  # What is wrong, as a sentence.
    hint: str = ""  # What to try.
    # The Unix time at which it began, by the worker's clock.
    since: float | None = None


class Fault(msgspec.Struct):
    """An error in the engine's log, in words that may leave the machine."""

    kind: ErrorKind  # The kind of error.
    message: str = ""  # The error message.
    hint: str = ""  # What to try.
    evidence: list[str] = []  # The messages that support it.
    # The id of the rule that matched.
    rule: str | None = None
    # The number of the log line, which only `inspect` knows.
    line: int | None = None


class Incident(Fault, kw_only=True):
    """A fault with its repeats. A later report may refine it under the same number."""

    number: Count  # Its number among the incidents.
    fatal: bool = False  # True if it ended the engine.
    count: Count = 1  # How often it happened.
    # The Unix time at which the sidecar read it.
    time: UnixTime | None = None
    # True if it was already in the log when the reading started.
    historical: bool = False
    # The file that `line` is in, when `inspect` has read several.
    file: str | None = None
