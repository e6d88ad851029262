"""The fleet in Prometheus's format. Each worker's own figures come from its sidecar."""

import asyncio
from collections import Counter
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from agent.control.auth import require
from agent.control.context import CONTEXT
from agent.control.feeds.upstreams import upstreams_of
from agent.control.fleet.survey import Survey
from agent.render.prometheus import Metric, Samples, page
from agent.schema.figures import lookup
from agent.schema.health import HealthState

# Each row: the name after enginewatch_fleet_, where its value is in a model, and its help.
_MODEL_GAUGES = (
    ("serving_workers", "serving", "Number of workers that are serving the model."),
    ("needed_workers", "workers_needed", "Number of workers needed at 80% utilization."),
    ("utilization_ratio", "utilization", "Demand divided by the serving capacity."),
    (
        "capacity_requests_per_second",
        "capacity.requests_per_second",
        "Requests per second that the serving workers can take.",
    ),
    (
        "demand_requests_per_second",
        "load.requests_per_second",
        "Requests per second that arrive at all workers.",
    ),
    (
        "capacity_tokens_per_second",
        "capacity.output_tokens_per_second",
        "Output tokens per second that the workers can generate.",
    ),
    (
        "demand_tokens_per_second",
        "load.output_tokens_per_second",
        "Output tokens per second that clients ask for.",
    ),
)


async def get_metrics(request: web.Request) -> web.Response:
    await require(request, "read")
    context = request.app[CONTEXT]
    fleet = _Fleet(await context.survey(), context.settings.objective)
    body = await asyncio.to_thread(lambda: page(METRICS, {None: fleet}))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _Fleet:
    """The workers that are not retired. Each method gives the samples of one metric."""

    def __init__(self, survey: Survey, objective: float) -> None:
        self._objective = objective
        self._survey = survey
        self._workers = workers = survey.views
        self._compared = {worker.id: worker.standing for worker in workers if worker.standing}
        self._models = survey.named(None)

    def weights(self) -> Samples:
        upstreams = upstreams_of(self._survey, self._models)
        return ((each.model, each.worker, each.engine_url or "", each.weight) for each in upstreams)

    def concurrency(self) -> Samples:
        for name, members in self._survey.members.items():
            results = (worker.full_calibration for worker in members if worker.is_serving)
            if name and (known := [result.concurrency for result in results if result]):
                yield name, sum(known)

    def states(self) -> Samples:
        counts = Counter(worker.health.state for worker in self._workers)
        return ((state, counts[state]) for state in HealthState)

    def objective(self) -> Samples:
        return [(self._objective,)]

    def slow(self) -> Samples:
        return [(sum(comparison.slow for comparison in self._compared.values()),)]

    def twin_ratios(self) -> Samples:
        return ((name, comparison.share_of_twins) for name, comparison in self._compared.items())

    def findings(self) -> Samples:
        return ((worker.id, found.id, 1) for worker in self._workers for found in worker.findings)

    def of_models(self, path: str) -> Samples:
        return ((model.model, lookup(model, path)) for model in self._models if model.model)


METRICS: list[Metric[_Fleet]] = [
    Metric("fleet_workers", "Number of workers in each health state.", ("state",), _Fleet.states),
    Metric("fleet_objective", "The share of requests that should be good.", (), _Fleet.objective),
    Metric(
        "fleet_slow_workers",
        "Number of workers well below their twins or their own past.",
        (),
        _Fleet.slow,
    ),
    Metric(
        "fleet_twin_ratio",
        "Calibrated throughput divided by the twins' median.",
        ("worker",),
        _Fleet.twin_ratios,
    ),
    Metric(
        "fleet_finding", "1 while a worker has this finding.", ("worker", "id"), _Fleet.findings
    ),
    Metric(
        "fleet_worker_weight",
        "The worker's part of its model's traffic, from 0 to 1.",
        ("model", "worker", "engine_url"),
        _Fleet.weights,
    ),
    Metric(
        "fleet_capacity_concurrency",
        "Calibrated number of concurrent requests.",
        ("model",),
        _Fleet.concurrency,
    ),
    *(
        Metric(f"fleet_{name}", help, ("model",), partial(_Fleet.of_models, path=path))
        for name, path, help in _MODEL_GAUGES
    ),
]
