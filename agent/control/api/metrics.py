"""The fleet in Prometheus's format. Each worker's own figures come from its sidecar."""

import time
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from agent.control import overview
from agent.control.auth import require
from agent.control.context import CONTEXT
from agent.schema.health import HealthState

# Each row: the name after enginewatch_fleet_, where its value is in a model, and its help.
MODEL_GAUGES = (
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
    body = await request.app[CONTEXT].read(_exposition)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _exposition(connection: Connection) -> bytes:
    registry = CollectorRegistry()
    registry.register(_FleetCollector(connection))
    return generate_latest(registry)


class _FleetCollector(Collector):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def collect(self) -> Iterator[Metric]:
        workers = overview.in_service(self._connection, time.time())
        states = Counter(worker.health.state for worker in workers)
        by_state = _gauge("workers", "Number of workers in each health state.", "state")
        for state in HealthState:
            by_state.add_metric([state], states[state])
        yield by_state
        slow = _gauge("slow_workers", "Number of workers well below their twins or their own past.")
        slow.add_metric(
            [], sum(bool(worker.standing and worker.standing.slow) for worker in workers)
        )
        yield slow
        shares = _gauge(
            "twin_ratio", "Calibrated throughput divided by the twins' median.", "worker"
        )
        for worker in workers:
            if worker.standing and worker.standing.share_of_twins is not None:
                shares.add_metric([worker.id], worker.standing.share_of_twins)
        yield shares
        findings = _gauge("finding", "1 while a worker has this finding.", "worker", "id")
        for worker in workers:
            for finding in worker.findings:
                findings.add_metric([worker.id, finding.id], 1)
        yield findings
        models = overview.describe_models(self._connection, workers, latencies=())
        for name, path, text in MODEL_GAUGES:
            family = _gauge(name, text, "model")
            for model in models:
                if model.model and (value := attrgetter(path)(model)) is not None:
                    family.add_metric([model.model], value)
            yield family


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"enginewatch_fleet_{name}", text, labels=labels)
