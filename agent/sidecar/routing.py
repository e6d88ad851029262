"""How much traffic a load balancer should send to this worker."""

from collections.abc import Sequence
from typing import NamedTuple

from agent.schema.hardware import has_unusable_gpu
from agent.schema.health import HealthState
from agent.schema.report import Command
from agent.schema.status import LiveStatus


class Routing(NamedTuple):
    is_up: bool
    # The weight, as a share of that of the model's best worker.
    share: float
    state: HealthState


class RoutingWatch:
    def __init__(self) -> None:
        # None until the sidecar has a verdict, so that its own start changes nothing.
        self.routing: Routing | None = None
        self._last_share = 1.0

    def update(
        self, status: LiveStatus, commands: Sequence[Command], *, is_ready: bool, has_server: bool
    ) -> None:
        """Take a settled status. Without `has_server`, the commands are old ones."""
        shares = (command.share for command in commands if command.kind == "weigh")
        share = next(shares, None)
        if share is not None and share > 0:
            self._last_share = min(1.0, share)
        # A server that is gone cannot take back a weight of 0.
        is_refused = share == 0 and has_server
        has_lost_gpu = has_unusable_gpu(status.gpus)
        state = status.health.state
        # Not knowing is no reason to take an engine out of service.
        is_up = (is_ready or state in (HealthState.UNKNOWN, HealthState.BLIND)) and not has_lost_gpu
        self.routing = Routing(is_up, 0.0 if is_refused else self._last_share, state)
