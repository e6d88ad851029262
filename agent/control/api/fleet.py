"""Routes about the whole fleet."""

import re
import time
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from sqlalchemy import Connection

from agent.control import summary
from agent.control.api.operations import Operations, query_of
from agent.control.context import CONTEXT
from agent.control.fleet.groups import Group
from agent.control.fleet.verdicts import Verdicts
from agent.control.fleet.views import WorkerView
from agent.control.incidents import listing

operations = Operations()


class IncidentQuery(msgspec.Struct):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 86400


class IncidentGroups(msgspec.Struct):
    groups: list[Group]


class TargetGroup(msgspec.Struct):
    targets: list[str]
    labels: dict[str, str]


@operations.add("GET /fleet", "read")
async def get_fleet(request: web.Request) -> Verdicts:
    """Returns the verdicts of the Fleet page: problems by cause, models and workers."""

    context = request.app[CONTEXT]
    survey = await context.survey()

    def read(connection: Connection) -> Verdicts:
        found = summary.of_fleet(connection, survey)
        found.workers = summary.of_workers(survey.views)
        return found

    return await context.read(read)


@operations.add("GET /incidents", "read", query=IncidentQuery)
async def list_incidents(request: web.Request) -> IncidentGroups:
    """Lists the fleet's recent incidents, grouped by cause."""
    context, now = request.app[CONTEXT], time.time()
    since = now - query_of(request, IncidentQuery).seconds
    return IncidentGroups(await context.read(listing.by_cause_since, since, now))


@operations.add("GET /targets", "read")
async def list_targets(request: web.Request) -> list[TargetGroup]:
    """Lists the sidecars that have an --advertise-url, for Prometheus's http_sd_configs."""
    workers = (await request.app[CONTEXT].survey()).views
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
