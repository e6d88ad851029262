"""A worker with its whole status, as the API returns it."""

from typing import Literal

import msgspec

from agent.control.fleet.digest import Demand
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import PeerComparison
from agent.schema.status import LiveStatus


class Recalibration(msgspec.Struct):
    """The latest request to recalibrate."""

    requested: float
    state: Literal["undelivered", "running", "done", "not_run"]
    # Why it has not run.
    note: str | None = None


class Worker(msgspec.Struct):
    id: str
    epoch: str
    sequence: int
    first_seen: float
    last_seen: float
    silent: bool
    status: LiveStatus
    health_since: float | None = None
    retired: bool = False
    duplicate_id: bool = False
    recalibration_pending: bool = False
    demand: Demand | None = None
    standing: PeerComparison | None = None
    usd_per_million_tokens: float | None = None
    # Its sidecar was shut down in order.
    goodbye: bool = False
    retired_time: float | None = None
    # A worker that was retired for being gone returns with its next report. This one does not.
    retired_by_operator: bool = False
    troubles: list[Trouble] = []
    recalibration: Recalibration | None = None
