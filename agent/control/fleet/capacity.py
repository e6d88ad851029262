"""What a model's workers can take, and how much of that their clients ask for."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from agent.control.fleet.digest import CalibrationSummary, EstimateSummary
from agent.control.fleet.views import WorkerView
from agent.schema.capacity import Mix
from parsers.events import Load

# Requests whose mean lengths are within this factor cost about the same.
_ALIKE = 1.5


class ModelCapacity(msgspec.Struct):
    concurrency: float | None = None
    output_tokens_per_second: float | None = None
    images_per_second: float | None = None
    embeddings_per_second: float | None = None
    requests_per_second: float | None = None


class ModelLoad(msgspec.Struct):
    running: float | None
    waiting: float | None
    requests_per_second: float | None
    output_tokens_per_second: float | None


class FleetCapacity(NamedTuple):
    """The first three are of the `measured` workers alone."""

    capacity: ModelCapacity
    headroom: ModelCapacity
    utilization: float | None
    # Each of the other workers that serve is taken to be an average one.
    overall_capacity: ModelCapacity
    overall_utilization: float | None
    # The demand in average workers.
    busy_workers: float | None
    measured: int = 0
    basis: Literal["estimate", "calibration"] | None = None


def balance(present: Sequence[WorkerView], serving: Sequence[WorkerView]) -> FleetCapacity:
    has_traffic = any(worker.demand.requests_per_second for worker in serving)
    # An idle worker's estimate is for other requests than those that the rest now get.
    estimated = [
        (worker, worker.estimate)
        for worker in serving
        if worker.estimate and (worker.demand.requests_per_second or not has_traffic)
    ]
    if estimated:
        return _by_estimates(estimated, serving)
    found = _by_calibrations(present, serving)
    if any(map(_outgrew_calibration, serving)):
        return FleetCapacity(found.capacity, ModelCapacity(), None, ModelCapacity(), None, None)
    return found


def load_of(workers: Sequence[WorkerView]) -> ModelLoad:
    loads = [worker.load for worker in workers]
    return ModelLoad(
        running=total(load.running for load in loads),
        waiting=total(load.waiting for load in loads),
        requests_per_second=total(worker.demand.requests_per_second for worker in workers),
        output_tokens_per_second=total(map(_tokens_asked, workers, loads)),
    )


def workers_needed(busy_workers: float | None, target: float) -> int | None:
    """At least one, or nothing would ever show new demand."""
    return None if busy_workers is None else max(1, math.ceil(round(busy_workers / target, 6)))


def total(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return round(sum(known), 4) if known else None


def _by_estimates(
    estimated: Sequence[tuple[WorkerView, EstimateSummary]], serving: Sequence[WorkerView]
) -> FleetCapacity:
    count, rate = len(estimated), sum(estimate.rate for _, estimate in estimated)
    results = [worker.full_calibration for worker, _ in estimated]
    capacity = ModelCapacity(
        concurrency=total(result.concurrency for result in results if result),
        output_tokens_per_second=total(_tokens_at_capacity(*each) for each in estimated),
        requests_per_second=round(rate, 4),
    )
    overall = _scaled(capacity, len(serving) / count)
    arrivals = [worker.demand.requests_per_second or 0.0 for worker, _ in estimated]
    if _are_alike([estimate.workload for _, estimate in estimated]):
        share = sum(arrivals) / rate
    else:  # then one worker's request is not worth another's
        pairs = zip(arrivals, estimated, strict=True)
        share = statistics.fmean(asked / estimate.rate for asked, (_, estimate) in pairs)
    everyone = total(worker.demand.requests_per_second for worker in serving)
    if everyone is None:
        return FleetCapacity(
            capacity, ModelCapacity(), None, overall, None, None, count, "estimate"
        )
    busy = share * count + max(0.0, everyone - sum(arrivals)) * count / rate
    return FleetCapacity(
        capacity=capacity,
        headroom=_scaled(capacity, 1 - share),
        utilization=round(share, 4),
        overall_capacity=overall,
        overall_utilization=round(busy / len(serving), 4),
        busy_workers=busy,
        measured=count,
        basis="estimate",
    )


def _tokens_at_capacity(worker: WorkerView, estimate: EstimateSummary) -> float | None:
    """Before any traffic, the estimate is for the workload that calibration measured."""
    result = worker.full_calibration
    if result and estimate.basis == "calibration" and not worker.demand.requests_per_second:
        return result.rate
    return estimate.rate * estimate.workload.output_tokens if estimate.workload else None


def _are_alike(mixes: Sequence[Mix | None]) -> bool:
    lengths = zip(*((mix.input_tokens, mix.output_tokens) for mix in mixes if mix), strict=True)
    return all(max(each) <= _ALIKE * min(each) for each in lengths)


def _outgrew_calibration(worker: WorkerView) -> bool:
    """Whether it has text traffic and no estimate, so that its calibration says too little."""
    result, has_traffic = worker.full_calibration, worker.demand.requests_per_second
    return bool(has_traffic and not worker.estimate and result and result.makes_text)


def _by_calibrations(present: Sequence[WorkerView], serving: Sequence[WorkerView]) -> FleetCapacity:
    """The balance of workers that have no estimate, such as image and embedding servers."""
    calibrated = [worker for worker in serving if worker.full_calibration]
    known = [result for worker in present if (result := worker.full_calibration)]
    if not serving:  # then the capacity is known to be nothing
        makes_images = any(result.makes_images for result in known)
        nothing = ModelCapacity(0, None, 0) if makes_images else ModelCapacity(0, 0)
        return FleetCapacity(nothing, ModelCapacity(), None, nothing, None, None)
    capacity = _sum_of([result for worker in calibrated if (result := worker.full_calibration)])
    average = _scaled(_sum_of(known), 1 / len(known), digits=12) if known else ModelCapacity()
    others = _scaled(average, len(serving) - len(calibrated))
    overall = ModelCapacity(*map(total, _pairs(capacity, others)))
    asked = _asked(serving)
    used = asked if len(calibrated) == len(serving) else _asked(calibrated)
    headroom = ModelCapacity(*(_minus(*pair) for pair in _pairs(capacity, used)))
    # Throughput cannot show an overload. Arrivals do, and so do the open requests of an engine
    # that counts no arrivals.
    if all(worker.recent.demand for worker in serving) and _share(_rates(asked), average):
        asked, used = _rates(asked), _rates(used)
    return FleetCapacity(
        capacity=capacity,
        headroom=headroom,
        utilization=_rounded(_share(used, capacity)),
        overall_capacity=overall,
        overall_utilization=_rounded(_share(asked, overall)),
        busy_workers=_share(asked, average),
        measured=len(calibrated),
        basis="calibration" if known else None,
    )


def _tokens_asked(worker: WorkerView, load: Load) -> float | None:
    """The output tokens per second that arrive, or else those that the engine generates."""
    arrivals = worker.recent.demand
    if arrivals and arrivals.output_tokens_per_second is not None:
        return arrivals.output_tokens_per_second
    return load.output_tokens_per_second


def _asked(workers: Sequence[WorkerView]) -> ModelCapacity:
    """The load in capacity's units. A request to an image engine is taken as one image."""
    load = load_of(workers)
    open_requests = total((load.running, load.waiting))
    return ModelCapacity(open_requests, load.output_tokens_per_second, load.requests_per_second)


def _rates(figures: ModelCapacity) -> ModelCapacity:
    return replace(figures, concurrency=None)


def _sum_of(results: Sequence[CalibrationSummary]) -> ModelCapacity:
    return ModelCapacity(
        total(result.concurrency for result in results),
        total(result.rate for result in results if result.makes_text),
        total(result.rate for result in results if result.makes_images),
        total(result.rate for result in results if result.makes_embeddings),
    )


def _scaled(figures: ModelCapacity, factor: float, digits: int = 4) -> ModelCapacity:
    return ModelCapacity(*(each and round(each * factor, digits) for each in astuple(figures)))


def _pairs(one: ModelCapacity, other: ModelCapacity) -> Iterable[tuple[float | None, float | None]]:
    return zip(astuple(one), astuple(other), strict=True)


def _minus(has: float | None, uses: float | None) -> float | None:
    return None if has is None or uses is None else round(has - uses, 4)


def _share(used: ModelCapacity, capacity: ModelCapacity) -> float | None:
    """By whichever runs out first."""
    pairs = _pairs(used, capacity)
    return max((uses / has for uses, has in pairs if has and uses is not None), default=None)


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, 4)
