"""What changes an engine's state, apart from the events that a parser finds in the log."""

import msgspec

from agent.core.scraped import Scrape
from agent.core.status import Lines
from parsers.events import Capacity, Error, Event, Setting


class LinesRead(Lines):
    """To be added to the counts."""

    # How many of the latest lines in a row have no shape that the parser knows.
    unknown_in_a_row: int | None = None


class Detected(msgspec.Struct):
    backend: str | None


class Launched(msgspec.Struct):
    """The engine's parent has started it. Its own first line has yet to come."""


class UnknownProgramFailed(msgspec.Struct):
    """No line has named an engine, and the log ends in a crash for now."""

    error: Error


class ProgressBar(msgspec.Struct):
    share: float


class Scraped(msgspec.Struct):
    """The engine's metrics, or None if they are not to be had. Repeating one changes nothing."""

    scrape: Scrape | None
    # There is no log that shows requests.
    counts_requests: bool = False


class ServedLongEnough(msgspec.Struct):
    """A failure from now on is no part of a crash loop."""


class LoggedLoadExpired(msgspec.Struct):
    """The engine does not log going idle, and its last figures are too old to be true."""


class FlagsRead(msgspec.Struct):
    flags: dict[str, Setting]


class CalibrationServed(msgspec.Struct):
    """Successful requests that the sidecar itself sent."""

    requests: int


class EvidenceFound(msgspec.Struct):
    """Lines from outside the log that bear on the present failure."""

    lines: list[str]


class IncidentsSeen(msgspec.Struct):
    """Gives the incidents that have no time yet this one."""

    time: float
    # They were in the log before the sidecar's first start.
    historical: bool


class IncidentsReported(msgspec.Struct):
    pass


class Attached(msgspec.Struct):
    """What a log would otherwise tell."""

    backend: str
    capacity: Capacity
    # When its process began, if that can be seen.
    process_began: float | None


class Probed(msgspec.Struct):
    """What the engine's API and its processes show. `Reader.observe` takes it."""

    answers: bool = False
    model: str | None = None
    version: str | None = None
    scrape: Scrape | None = None
    process_ended: bool = False
    # The title of a child process that it cannot serve without.
    dead_worker: str | None = None
    flags: dict[str, Setting] | None = None
    # For an engine that is watched without a log.
    attached: Attached | None = None


Input = (
    Event
    | LinesRead
    | Detected
    | Launched
    | UnknownProgramFailed
    | ProgressBar
    | Scraped
    | ServedLongEnough
    | LoggedLoadExpired
    | Attached
    | FlagsRead
    | CalibrationServed
    | EvidenceFound
    | IncidentsSeen
    | IncidentsReported
)
