"""Says when a model has too few workers for its present demand."""

from collections import Counter
from collections.abc import Sequence

from agent.control.fleet.demand import workers_needed
from agent.control.fleet.models import Model
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import WorkerView
from agent.render.units import number


def shortage(model: Model, workers: Sequence[WorkerView]) -> Trouble | None:
    """It follows the present demand, so a short peak raises no alert."""
    demand = model.load.requests_per_second
    if not demand or model.awaited:
        return None
    if not model.serving:
        return _outage(model, workers)
    needed = workers_needed(model.utilization and model.utilization * model.serving)
    if needed is None or needed <= model.serving:
        return None
    at_most = "at most " if model.capacity_is_upper_bound else ""
    at_least = "at least " if model.capacity_is_upper_bound else ""
    evidence = [
        f"Demand is {number(demand)} requests/s, and capacity is "
        f"{at_most}{number(model.capacity.requests_per_second)}."
    ]
    if idle := model.workers - model.serving:
        evidence.append(f"Workers of this model that are not serving: {idle:,}.")
    return Trouble(
        state="too_few_workers",
        id=f"too_few_workers {model.model}",
        text=f"its demand needs {at_least}{number(needed)} workers at "
        f"{model.target_utilization:.0%} utilization, and it has {model.serving:,} serving",
        hint=f"Add {at_least}{number(needed - model.serving)} more, or reduce the traffic.",
        evidence=evidence,
    )


def _outage(model: Model, workers: Sequence[WorkerView]) -> Trouble | None:
    down = [each for each in workers if not each.health.state.traits.is_intended]
    # New workers of a model that was stopped on purpose are no outage while they load.
    if not any(each.digest.arrivals for each in down):
        return None
    states = Counter(each.health.state for each in down)
    listed = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    demand = number(model.load.requests_per_second)
    return Trouble(
        state="too_few_workers",
        id=f"too_few_workers {model.model}",
        text="it has had traffic lately, and none of its workers is serving",
        hint="Repair one of its workers, or add another.",
        evidence=[f"Its last known demand is {demand} requests/s.", f"Workers: {listed}."],
    )
