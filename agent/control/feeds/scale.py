"""The number of workers that an autoscaler should run."""

import msgspec

from agent.control.fleet.demand import DemandSeries, workers_needed
from agent.control.fleet.models import Model


class Scale(msgspec.Struct):
    """An autoscaler needs a number even when the demand or the capacity is unknown."""

    workers_needed: int
    # If not, `workers_needed` is the number of workers that the model has or had, and at least 1.
    is_known: bool


def scale_of(model: Model | None, demand: DemandSeries, target: float) -> Scale:
    """`model` is None once all of its workers are retired."""
    busy_workers = model.busy_workers if model else demand.busy_workers
    if needed := workers_needed(busy_workers, target):
        return Scale(needed, is_known=True)
    present = model.workers - model.gone if model else 0
    return Scale(max(1, present, demand.latest.serving), is_known=False)
