"""What the stacks add to the health of an engine that seems stuck or stalled."""

from agent.schema.hang import Hang
from agent.schema.health import Health, HealthState

# A compiler can also loop for ever, so any start is stuck after this many times the limit.
_PATIENCE = 4


def health_with(verdict: Health, hang: Hang, stuck_for: float | None, stuck_after: float) -> Health:
    """Return the health with the place. A start that is slow but working is still loading."""
    reason = str(verdict.reason).rstrip(".")
    if verdict.state != HealthState.STUCK or not hang.is_working:
        return Health(verdict.state, f"{reason}. {hang.summary}")
    is_overdue = stuck_for is None or stuck_for >= _PATIENCE * stuck_after
    state = HealthState.STUCK if is_overdue else HealthState.LOADING
    return Health(state, f"slow but working. {hang.summary} The log has shown {reason}")
