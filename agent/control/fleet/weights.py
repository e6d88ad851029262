"""How a router should share a model's traffic among its workers."""

from collections.abc import Iterable, Mapping, Sequence

from agent.control.fleet.views import WorkerView
from agent.schema.health import HealthState

# A weight doubles or halves in this many seconds at the quickest. It drops to 0 at once.
_DOUBLING_SECONDS = 10.0
# A new or recovered worker starts at this part of its weight, while its caches are cold.
_FIRST_PART = 0.5
# No worker gets less than this part of the best one's weight, or it could not be measured again.
_LEAST_SHARE = 0.02
_MAX_DOUBLINGS = 30


def replaced(workers: Iterable[WorkerView]) -> set[str]:
    """Return the ids of the gone workers whose address another worker has reported since."""
    addressed = [worker for worker in workers if worker.digest.engine_url]
    addressed.sort(key=lambda worker: worker.last_seen)
    latest = {worker.digest.engine_url: worker for worker in addressed}
    return {
        worker.id
        for worker in addressed
        if latest[worker.digest.engine_url] is not worker and worker.is_gone
    }


def routable(workers: Sequence[WorkerView]) -> list[WorkerView]:
    """Return the workers that should get requests."""
    found = [worker for worker in workers if worker.is_routable]
    well = [worker for worker in found if not worker.digest.fails_most_requests]
    if any(not worker.is_gone for worker in well):
        return well
    # If every worker fails, the cause is probably not in the workers.
    return found or [worker for worker in workers if _is_unknown(worker)]


def _is_unknown(worker: WorkerView) -> bool:
    digest = worker.digest
    return digest.takes_requests is None and digest.health.state == HealthState.UNKNOWN


class Weights:
    """One model's weights, in average workers, which follow their targets gradually."""

    def __init__(self) -> None:
        self.current: dict[str, float] = {}
        self._time = 0.0

    def follow(self, targets: Mapping[str, float], now: float) -> None:
        """Move towards `targets`. A worker that is not among them has no weight."""
        doublings = max(0.0, now - self._time) / _DOUBLING_SECONDS
        step = 2 ** min(doublings, _MAX_DOUBLINGS)
        least = _LEAST_SHARE * max(targets.values(), default=0.0)
        first_part = _FIRST_PART if self.current else 1.0
        moved = {}
        for name, target in targets.items():
            wanted = max(target, least)
            earlier = self.current.get(name)
            if earlier is None:
                moved[name] = max(first_part * wanted, least)
            else:
                moved[name] = min(max(wanted, earlier / step), earlier * step)
        self.current = moved
        self._time = now

    def of_total(self, workers: Sequence[WorkerView]) -> dict[str, float]:
        whole = sum(self.current.values()) or 1.0
        return {each.id: round(self.current.get(each.id, 0.0) / whole, 8) for each in workers}
