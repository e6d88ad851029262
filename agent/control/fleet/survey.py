"""The whole fleet at one moment: its workers, and the figures of its models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.control.fleet import weights
from agent.control.fleet.models import Model, ModelTracker, by_model, served_names
from agent.control.fleet.shortage import shortage
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import WorkerView

# A load balancer takes whole percentages, and a smaller change would only wake the sidecar.
_SHARE_DIGITS = 2
_LEAST_SHARE = 0.01


class Survey(NamedTuple):
    time: float = 0.0
    # The workers that are not retired, by id.
    workers: Mapping[str, WorkerView] = {}
    members: Mapping[str | None, Sequence[WorkerView]] = {}
    models: Mapping[str | None, Model] = {}
    # Each worker's weight divided by that of its model's best worker.
    shares: Mapping[str, float] = {}
    shortages: Mapping[str, Trouble] = {}
    slow: Sequence[str] = ()
    served_names: Mapping[str | None, set[str]] = {}

    @property
    def views(self) -> list[WorkerView]:
        return list(self.workers.values())

    def add_comparisons(self, views: Iterable[WorkerView]) -> None:
        """Give workers that were read since the survey their standing among their twins."""
        for worker in views:
            if not worker.is_gone and (surveyed := self.workers.get(worker.id)):
                worker.standing = surveyed.standing

    def named(self, name: str | None) -> list[Model]:
        """Return all models, or the one with this name, or else those loaded from this path."""
        if name is None:
            return list(self.models.values())
        served = self.served_names.get(name, set())
        own = self.models.get(name)
        if own and (own.serving or not served):
            return [own]
        return [self.models[each] for each in sorted(served)]


def survey_of(
    workers: Mapping[str, WorkerView], trackers: dict[str | None, ModelTracker], now: float
) -> Survey:
    """Return the survey, and bring the `trackers` up to date with it."""
    members = by_model(workers.values())
    replaced = weights.replaced(workers.values())
    models = {}
    shares: dict[str, float] = {}
    shortages = {}
    for name, own in members.items():
        tracker = trackers.setdefault(name, ModelTracker(name))
        model = models[name] = tracker.observe(own, now, replaced)
        if name is None:  # workers of unknown models have nothing in common
            continue
        shares |= _shares(model.weights)
        if trouble := shortage(model, own):
            shortages[name] = trouble
    slow = [each.id for each in workers.values() if each.standing and each.standing.slow]
    names = served_names(workers.values())
    return Survey(now, workers, members, models, shares, shortages, slow, names)


def _shares(of_total: Mapping[str, float]) -> dict[str, float]:
    best = max(of_total.values())
    return {
        name: weight and max(_LEAST_SHARE, round(weight / best, _SHARE_DIGITS))
        for name, weight in of_total.items()
    }
