"""What has happened to a worker: its minutes, incidents and events."""

from typing import Literal

import msgspec

from agent.control.fleet.digest import Demand
from agent.control.fleet.figures import Figures, figures_of
from agent.schema.hang import Hang
from agent.schema.health import HealthState
from agent.schema.problems import Incident
from agent.schema.status import Requests
from parsers.events import Load, Phase

EventKind = Literal[
    "start",
    "ready",
    "change",
    "health",
    "finding",
    "finding_ended",
    "calibration",
    "incident",
    "silent",
    "retired",
    "restored",
]


class Point(msgspec.Struct):
    """A minute of a worker's history. Its totals are cumulative within an epoch."""

    time: float
    epoch: str
    phase: Phase
    health: HealthState
    requests: Requests
    load: Load
    errors: dict[str, int]
    demand: Demand | None = None
    load_is_calibration: bool = False
    model: str | None = None
    figures: Figures | None = None

    @property
    def known_figures(self) -> Figures:
        """The minute's figures. A row that was stored without them gives a few from its load."""
        if self.figures:
            return self.figures
        demand = self.demand or Demand()
        load = Load() if self.load_is_calibration else self.load
        return figures_of(
            requests_per_second=demand.requests_per_second,
            output_tokens_per_second=demand.output_tokens_per_second,
            running=load.running,
            waiting=load.waiting,
            kv_usage=load.kv_usage,
        )


class PastIncident(Incident):
    epoch: str = ""
    # The time of its latest repeat.
    last_time: float | None = None


class Event(msgspec.Struct):
    time: float
    kind: EventKind
    text: str
    hint: str | None = None
    evidence: list[str] = []
    # Only if it counts as an incident.
    cause: str | None = None
    # Where the engine's processes were, if it was stuck or stalled.
    hang: Hang | None = None
    # When the findings began, for the event of their end.
    since: float | None = None
