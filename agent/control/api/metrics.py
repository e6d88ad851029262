"""The fleet in Prometheus's format. Each worker's own figures come from its sidecar."""

import time
from collections import Counter
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy import Connection

from agent.control import overview
from agent.control.auth import require
from agent.control.context import CONTEXT
from agent.render.prometheus import Metric, Samples, page
from agent.schema.figures import lookup
from agent.schema.health import HealthState

# Each row: the name after enginewatch_fleet_, where its value is in a model, and its help.
_MODEL_GAUGES = (
    ("serving_workers", "serving", "Number of workers that are serving the model."),
    ("needed_workers", "workers_needed", "Number of workers needed at 80% utilization."),
    ("utilization_ratio", "overall_utilization", "Demand divided by the serving capacity."),
    ("capacity_concurrency", "capacity.concurrency", "Calibrated number of concurrent requests."),
    (
        "capacity_tokens_per_second",
        "capacity.output_tokens_per_second",
        "Output tokens per second that the workers can generate.",
    ),
    (
        "demand_tokens_per_second",
        "load.output_tokens_per_second",
        "Output tokens per second generated for clients.",
    ),
)


async def get_metrics(request: web.Request) -> web.Response:
    await require(request, "read")
    body = await request.app[CONTEXT].read(lambda database: page(METRICS, {None: _Fleet(database)}))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _Fleet:
    """The workers that are not retired. Each method gives the samples of one metric."""

    def __init__(self, connection: Connection) -> None:
        self._workers = workers = overview.in_service(connection, time.time())
        self._compared = {worker.id: worker.standing for worker in workers if worker.standing}
        self._models = overview.describe_models(connection, workers, latencies=())

    def states(self) -> Samples:
        counts = Counter(worker.health.state for worker in self._workers)
        return ((state, counts[state]) for state in HealthState)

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
    *(
        Metric(f"fleet_{name}", help, ("model",), partial(_Fleet.of_models, path=path))
        for name, path, help in _MODEL_GAUGES
    ),
]
