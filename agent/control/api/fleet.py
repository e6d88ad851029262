"""Routes about the whole fleet."""

import re
import time
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from sqlalchemy import Connection

from agent.control import overview, summary
from agent.control.api.operations import Operations, query_of
from agent.control.api.workers import Period
from agent.control.auth import refusal
from agent.control.context import CONTEXT
from agent.control.fleet.figures import Series
from agent.control.fleet.groups import Group
from agent.control.fleet.models import TARGET_UTILIZATION, Model, Scale, scale
from agent.control.fleet.verdicts import Verdicts
from agent.control.fleet.views import WorkerView
from agent.control.storage import series
from agent.schema.status import Latencies

operations = Operations()


class ModelQuery(msgspec.Struct):
    model: str | None = None
    target_utilization: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = TARGET_UTILIZATION


class ModelPeriod(Period):
    model: str = ""


class Models(msgspec.Struct):
    models: list[Model]


class IncidentQuery(msgspec.Struct):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = overview.INCIDENT_SECONDS


class IncidentGroups(msgspec.Struct):
    groups: list[Group]


class TargetGroup(msgspec.Struct):
    targets: list[str]
    labels: dict[str, str]


@operations.add("GET /fleet", "read")
async def get_fleet(request: web.Request) -> Verdicts:
    """Returns the verdicts of the Fleet page: problems by cause, models and workers."""

    def read(connection: Connection) -> Verdicts:
        views = overview.in_service(connection, now := time.time())
        found = summary.of_fleet(connection, views, now)
        found.workers = summary.of_workers(views)
        return found

    return await request.app[CONTEXT].read(read)


@operations.add("GET /models", "read", query=ModelQuery)
async def list_models(request: web.Request) -> Models:
    """Lists each model's capacity, load, headroom, routing weights and workers needed."""
    asked = query_of(request, ModelQuery)

    def read(connection: Connection) -> list[Model]:
        workers = overview.in_service(connection, time.time())
        names = {worker.digest.model for worker in _chosen(workers, asked.model)}
        chosen = [worker for worker in workers if worker.digest.model in names]
        latencies = Latencies.__struct_fields__
        return overview.describe_models(connection, chosen, latencies, asked.target_utilization)

    return Models(await request.app[CONTEXT].read(read))


@operations.add("GET /scale", "read", query=ModelQuery)
async def get_scale(request: web.Request) -> Scale:
    """Returns the number of workers that a model needs, for an autoscaler. It is never null."""
    asked = query_of(request, ModelQuery)

    def read(connection: Connection) -> Scale:
        workers = _chosen(overview.in_service(connection, time.time()), asked.model)
        if asked.model is None and len({each.digest.model for each in workers} - {None}) > 1:
            raise refusal(web.HTTPBadRequest, "The fleet has several models. Name one with model.")
        return scale(workers, asked.target_utilization)

    return await request.app[CONTEXT].read(read)


def _chosen(workers: list[WorkerView], name: str | None) -> list[WorkerView]:
    return [worker for worker in workers if name is None or worker.serves(name)]


@operations.add("GET /models/series", "read", query=ModelPeriod)
async def get_model_series(request: web.Request) -> Series:
    """Returns a model's figures for each minute, or for each 15 minutes beyond a day."""
    asked, context = query_of(request, ModelPeriod), request.app[CONTEXT]
    days = context.settings.history_days
    return await context.read(series.read, "model", asked.model, asked.seconds, time.time(), days)


@operations.add("GET /incidents", "read", query=IncidentQuery)
async def list_incidents(request: web.Request) -> IncidentGroups:
    """Lists the fleet's recent incidents, grouped by cause."""
    since = time.time() - query_of(request, IncidentQuery).seconds

    def read(connection: Connection) -> list[Group]:
        workers = overview.in_service(connection, time.time())
        return overview.incident_groups(connection, workers, since, time.time())

    return IncidentGroups(await request.app[CONTEXT].read(read))


@operations.add("GET /targets", "read")
async def list_targets(request: web.Request) -> list[TargetGroup]:
    """Lists the sidecars that have an --advertise-url, for Prometheus's http_sd_configs."""
    workers = await request.app[CONTEXT].read(overview.in_service, time.time())
    return [
        target for worker in workers if not worker.digest.goodbye and (target := _target(worker))
    ]


def _target(worker: WorkerView) -> TargetGroup | None:
    try:
        url = urlsplit(worker.digest.advertise_url or "")
    except ValueError:
        return None
    if url.scheme not in ("http", "https") or not url.netloc:
        return None
    # With the prefix, no label of a worker can steer the scrape or replace one of ours.
    own = {re.sub(r"[^A-Za-z0-9]", "_", key): value for key, value in worker.digest.labels.items()}
    labels = {
        "__scheme__": url.scheme,
        "__metrics_path__": f"{url.path.removesuffix('/metrics').rstrip('/')}/metrics",
        "worker": worker.id,
        **{f"label_{key}": value for key, value in own.items()},
    }
    return TargetGroup([url.netloc], labels)
