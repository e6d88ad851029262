"""For each model: what its workers can take, what they are given, and how to share it out."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from agent.control.fleet import weights
from agent.control.fleet.capacity import Speeds, speeds_of
from agent.control.fleet.demand import (
    PATIENCE,
    TARGET_UTILIZATION,
    DemandSeries,
    Observation,
    arrivals_at,
    workers_needed,
)
from agent.control.fleet.digest import Unit
from agent.control.fleet.figures import merge_latencies
from agent.control.fleet.views import WorkerView, usd_per_million
from agent.schema.histogram import Latency


class Rates(msgspec.Struct):
    """A rate of requests, and the same rate in what the model makes."""

    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    images_per_second: float | None = None
    embeddings_per_second: float | None = None


class ModelLoad(Rates):
    running: float | None = None
    waiting: float | None = None


class Model(msgspec.Struct, kw_only=True):
    # The name that clients ask for.
    model: str | None
    workers: int
    # Those of `workers` that are silent or stopped.
    gone: int
    # Those that have not reported since the server was unavailable. They count as they last were.
    awaited: int = 0
    serving: int
    # Of those that serve. A result that is a lower bound or is noisy does not count.
    calibrated: int
    # It is calibration if no estimate has live traffic in it.
    basis: Literal["estimate", "calibration"] | None = None
    # Those that serve and have no estimate for this traffic.
    without_estimate: int = 0
    capacity: Rates
    capacity_is_upper_bound: bool = False
    # The demand.
    load: ModelLoad
    # Capacity minus demand, and demand divided by capacity.
    headroom: Rates
    utilization: float | None
    # The highest demand of the last ten minutes, in average workers.
    busy_workers: float | None = None
    # Workers are missing, so the demand and `busy_workers` are at least the last known ones.
    is_held: bool = False
    target_utilization: float = TARGET_UTILIZATION
    workers_needed: int | None = None
    workers_short: int | None = None
    # They add up to 1, unless no worker can take requests.
    weights: dict[str, float]
    usd_per_million_tokens: float | None
    latency: dict[str, Latency | None] = {}
    # Over the workers' own windows, of which the longest is `recent_seconds`.
    recent_latency: dict[str, Latency] = {}
    recent_seconds: float | None = None

    def at_target(self, target: float) -> "Model":
        needed = workers_needed(self.busy_workers, target)
        short = None if needed is None else max(0, needed - self.serving)
        return replace(self, target_utilization=target, workers_needed=needed, workers_short=short)


def by_model(workers: Collection[WorkerView]) -> dict[str | None, list[WorkerView]]:
    """Group the workers by the name that clients ask for."""
    served = served_names(workers)
    found = defaultdict(list)
    for worker in workers:
        name = worker.digest.model
        # An engine that is still loading may have logged only what it loads.
        if not worker.digest.served_model and not worker.is_routable:
            names = served.get(name, ())
            name = next(iter(names)) if len(names) == 1 else name
        found[name].append(worker)
    return dict(sorted(found.items(), key=lambda item: (item[0] is None, item[0])))


def served_names(workers: Iterable[WorkerView]) -> dict[str | None, set[str]]:
    """Return the names under which each path or repository is served."""
    found: dict[str | None, set[str]] = defaultdict(set)
    for worker in workers:
        digest = worker.digest
        if digest.model_source and digest.served_model:
            found[digest.model_source].add(digest.served_model)
    return dict(found)


class ModelTracker:
    """What is remembered of a model from one look at its workers to the next."""

    def __init__(self, name: str | None, demand: DemandSeries | None = None) -> None:
        self.name = name
        self.demand = demand or DemandSeries()
        self._weights = weights.Weights()

    def observe(
        self, workers: Sequence[WorkerView], now: float, replaced: Collection[str] = ()
    ) -> Model:
        """Return the model as it is now. The `replaced` workers have lost their address."""
        present = [each for each in workers if _is_awaited(each) or not each.is_gone]
        serving = [each for each in present if each.is_serving or _was_serving(each)]
        awaited = sum(each.awaited for each in present)
        speeds = self._weigh([each for each in workers if each.id not in replaced], serving, now)
        seen = Observation(
            arrivals=arrivals_at(workers, now),
            worker_capacity=speeds.average,
            is_upper_bound=speeds.is_upper_bound,
            serving=len(serving),
            down=sum(_is_down(each, now) for each in workers),
            lacks_news=awaited > 0,
        )
        self.demand.observe(seen, now)
        demand = self.demand.latest.requests_per_second
        capacity = speeds.average and speeds.average * len(serving) if serving else 0.0
        headroom = None if capacity is None or demand is None else capacity - demand
        unit, size = _request_size(present, speeds)
        busy_workers = self.demand.busy_workers
        windows = (each.recent.seconds for each in serving)
        return Model(
            model=self.name,
            workers=len(workers),
            gone=len(workers) - len(present),
            awaited=awaited,
            serving=len(serving),
            calibrated=sum(each.full_calibration is not None for each in serving),
            basis=_basis(speeds),
            without_estimate=len(serving) - len(speeds.estimates),
            capacity=_rates(capacity, unit, size),
            capacity_is_upper_bound=speeds.is_upper_bound,
            load=_load(present, _rates(demand, unit, size)),
            headroom=_rates(headroom, unit, size),
            utilization=round(demand / capacity, 4) if capacity and demand is not None else None,
            busy_workers=busy_workers and round(busy_workers, 4),
            is_held=self.demand.latest.is_held and demand is not None,
            weights=self._weights.of_total(workers),
            usd_per_million_tokens=_cost(serving, speeds, unit, size),
            recent_latency=_recent_latency(serving),
            recent_seconds=max(filter(None, windows), default=None),
        ).at_target(TARGET_UTILIZATION)

    def _weigh(
        self, workers: Sequence[WorkerView], serving: Sequence[WorkerView], now: float
    ) -> Speeds:
        routable = weights.routable(workers)
        counted = {each.id for each in serving}
        speeds = speeds_of(serving, [each for each in routable if each.id not in counted])
        self._weights.follow({each.id: speeds.relative[each.id] for each in routable}, now)
        return speeds


def _is_awaited(worker: WorkerView) -> bool:
    return worker.awaited and not worker.is_stopped


def _was_serving(worker: WorkerView) -> bool:
    return worker.awaited and worker.is_routable


def _is_down(worker: WorkerView, now: float) -> bool:
    if worker.is_stopped or worker.is_serving:
        return False
    has_fault = worker.health.state.traits.needs_action or worker.digest.has_lost_gpu
    return has_fault and now - worker.last_seen < PATIENCE


def _basis(speeds: Speeds) -> Literal["estimate", "calibration"] | None:
    if not speeds.estimates:
        return None
    is_calibration = all(each.basis == "calibration" for each in speeds.estimates)
    return "calibration" if is_calibration else "estimate"


def _request_size(workers: Sequence[WorkerView], speeds: Speeds) -> tuple[Unit, float | None]:
    """Return what the model makes, and how much of that the mean request asks for."""
    estimates = speeds.estimates or [each.estimate for each in workers if each.estimate]
    unit: Unit = estimates[0].unit if estimates else "output_tokens"
    if unit == "output_tokens":
        asked = [each for worker in workers if (each := worker.demand).output_tokens_per_second]
        if requests := _total(each.requests_per_second for each in asked):
            return unit, sum(each.output_tokens_per_second or 0 for each in asked) / requests
    sizes = [size for each in estimates if (size := each.request_size)]
    return unit, statistics.fmean(sizes) if sizes else None


def _rates(requests: float | None, unit: Unit, size: float | None) -> Rates:
    if requests is None:
        return Rates()
    rates = Rates(round(requests, 4))
    if size is not None or not requests:
        setattr(rates, f"{unit}_per_second", round(requests * (size or 0), 4))
    return rates


def _load(workers: Sequence[WorkerView], demand: Rates) -> ModelLoad:
    loads = [worker.load for worker in workers]
    load = ModelLoad(**asdict(demand))
    load.running = _total(each.running for each in loads)
    load.waiting = _total(each.waiting for each in loads)
    if demand.requests_per_second is None:
        load.output_tokens_per_second = _total(each.output_tokens_per_second for each in loads)
    return load


def _cost(
    serving: Sequence[WorkerView], speeds: Speeds, unit: Unit, size: float | None
) -> float | None:
    """Return the cost of a million output tokens on the workers that have a price."""
    priced = [each for each in serving if each.digest.price_per_hour is not None]
    if not (priced and speeds.average and size) or unit != "output_tokens" or speeds.is_upper_bound:
        return None
    requests = speeds.average * sum(speeds.relative[each.id] for each in priced)
    return usd_per_million(sum(each.digest.price_per_hour or 0 for each in priced), requests * size)


def _total(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return round(sum(known), 4) if known else None


def _recent_latency(workers: Sequence[WorkerView]) -> dict[str, Latency]:
    recent = [worker.recent for worker in workers]
    known = {
        "ttft": [each.ttft for each in recent if each.ttft],
        "e2e": [each.e2e for each in recent if each.e2e],
    }
    return {name: merge_latencies(parts) for name, parts in known.items() if parts}
