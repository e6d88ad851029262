"""For each model: what its workers can take, what they are given, and how to share it out."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from agent.control.fleet.capacity import (
    ModelCapacity,
    ModelLoad,
    balance,
    load_of,
    total,
    workers_needed,
)
from agent.control.fleet.figures import merge_latencies
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import WorkerView
from agent.render.units import number
from agent.schema.histogram import Latency

TARGET_UTILIZATION = 0.8


class Model(msgspec.Struct, kw_only=True):
    model: str | None
    workers: int
    # Those of `workers` that are silent or stopped. They count in no figure below.
    gone: int
    serving: int
    # Of those that serve. A result that is a lower bound or is noisy does not count.
    calibrated: int
    # What the capacity comes from: estimate or calibration.
    basis: Literal["estimate", "calibration"] | None = None
    # Those that serve and have no such figure. The next three leave them out.
    without_estimate: int = 0
    capacity: ModelCapacity
    headroom: ModelCapacity
    utilization: float | None
    # Of all that serve. A worker without a figure counts as an average one.
    overall_capacity: ModelCapacity
    overall_utilization: float | None
    load: ModelLoad
    target_utilization: float
    workers_needed: int | None
    workers_short: int | None
    # They add up to 1, unless no worker serves.
    weights: dict[str, float]
    usd_per_million_tokens: float | None
    latency: dict[str, Latency | None]
    # Over the workers' own windows, of which the longest is `recent_seconds`.
    recent_latency: dict[str, Latency] = {}
    recent_seconds: float | None = None


class Scale(msgspec.Struct):
    """An autoscaler needs a number even when the demand or the capacity is unknown."""

    workers_needed: int
    # If not, `workers_needed` is the present number of workers, or 1 if there is none.
    is_known: bool


def by_model(workers: Iterable[WorkerView]) -> dict[str | None, list[WorkerView]]:
    found = defaultdict(list)
    for worker in workers:
        found[worker.digest.model].append(worker)
    return dict(sorted(found.items(), key=lambda item: (item[0] is None, item[0])))


def describe(
    name: str | None,
    workers: Sequence[WorkerView],
    latency: Mapping[str, Latency | None],
    target: float = TARGET_UTILIZATION,
) -> Model:
    present = [worker for worker in workers if not worker.is_gone]
    serving = [worker for worker in present if worker.is_serving]
    calibrated = [worker for worker in serving if worker.full_calibration]
    found = balance(present, serving)
    needed = workers_needed(found.busy_workers, target)
    return Model(
        model=name,
        workers=len(workers),
        gone=len(workers) - len(present),
        serving=len(serving),
        calibrated=len(calibrated),
        basis=found.basis,
        without_estimate=len(serving) - found.measured,
        capacity=found.capacity,
        headroom=found.headroom,
        utilization=found.utilization,
        overall_capacity=found.overall_capacity,
        overall_utilization=found.overall_utilization,
        load=load_of(serving),
        target_utilization=target,
        workers_needed=needed,
        workers_short=None if needed is None else max(0, needed - len(serving)),
        weights=_weights(workers, present, serving),
        usd_per_million_tokens=_price(calibrated),
        latency=dict(latency),
        recent_latency=_recent_latency(serving),
        recent_seconds=max(filter(None, (each.recent.seconds for each in serving)), default=None),
    )


def scale(workers: Sequence[WorkerView], target: float) -> Scale:
    model = describe(None, workers, {}, target)
    unchanged = max(1, model.workers - model.gone)
    return Scale(model.workers_needed or unchanged, model.workers_needed is not None)


def shortage(name: str, workers: Sequence[WorkerView]) -> Trouble | None:
    model = describe(name, workers, {})
    if not model.serving:
        return _outage(name, workers)
    if not model.workers_short:
        return None
    load, capacity = model.load, model.overall_capacity
    demands = [
        ("open requests", total((load.running, load.waiting)), capacity.concurrency),
        ("output tokens/s", load.output_tokens_per_second, capacity.output_tokens_per_second),
        ("images/s", load.requests_per_second, capacity.images_per_second),
    ]
    if capacity.requests_per_second:
        demands = [("requests/s", load.requests_per_second, capacity.requests_per_second)]
    evidence = [
        f"Demand is {number(asked)} {unit}, and capacity is {number(has)}."
        for unit, asked, has in demands
        if asked is not None and has
    ]
    if idle := model.workers - model.serving:
        evidence.append(f"Workers of this model that are not serving: {idle:,}.")
    return Trouble(
        state="too_few_workers",
        id=f"too_few_workers {model.model}",
        text=f"its demand needs {number(model.workers_needed)} workers at "
        f"{model.target_utilization:.0%} utilization, and it has {model.serving:,} serving",
        hint=f"Add {number(model.workers_short)} more, or reduce the traffic.",
        evidence=evidence,
    )


def _outage(name: str, workers: Sequence[WorkerView]) -> Trouble | None:
    """Demand cannot be seen while no worker serves, so it is the last that they reported."""
    down = [each for each in workers if not (each.health.state.traits.is_intended or each.awaited)]
    recent = (each.digest.recent for each in down)
    asked = total(each.demand.requests_per_second for each in recent if each and each.demand)
    if not asked:
        return None
    states = Counter(each.health.state for each in down)
    listed = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    return Trouble(
        state="too_few_workers",
        id=f"too_few_workers {name}",
        text="it has had traffic lately, and none of its workers is serving",
        hint="Repair one of its workers, or add another.",
        evidence=[f"Its last known demand is {number(asked)} requests/s.", f"Workers: {listed}."],
    )


def _recent_latency(workers: Sequence[WorkerView]) -> dict[str, Latency]:
    recent = [worker.recent for worker in workers]
    known = {
        "ttft": [each.ttft for each in recent if each.ttft],
        "e2e": [each.e2e for each in recent if each.e2e],
    }
    return {name: merge_latencies(parts) for name, parts in known.items() if parts}


def _weights(
    workers: Sequence[WorkerView], present: list[WorkerView], serving: list[WorkerView]
) -> dict[str, float]:
    known = {worker.id: result.rate for worker in present if (result := worker.full_calibration)}
    typical = statistics.median(known.values()) if known else 1.0
    # If every worker fails, the cause is probably not in the workers.
    serving = [worker for worker in serving if not worker.digest.fails_most_requests] or serving
    rates = {worker.id: known.get(worker.id, typical) for worker in serving}
    whole = sum(rates.values()) or 1.0
    return {worker.id: round(rates.get(worker.id, 0.0) / whole, 8) for worker in workers}


def _price(calibrated: list[WorkerView]) -> float | None:
    priced = [
        (price, worker.calibration.rate)
        for worker in calibrated
        if worker.calibration and (price := worker.usd_per_million_tokens) is not None
    ]
    whole = sum(rate for _, rate in priced)
    return round(sum(price * rate for price, rate in priced) / whole, 4) if priced else None
