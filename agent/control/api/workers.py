"""Routes about single workers."""

import time
from typing import Annotated

import msgspec
from aiohttp import web
from sqlalchemy import Connection

from agent.control.api.operations import Operations, found, query_of
from agent.control.context import CONTEXT
from agent.control.fleet.figures import Series
from agent.control.fleet.history import Event, PastIncident, Point
from agent.control.fleet.workers import Worker
from agent.control.storage import commands, history, retirement, series, workers

operations = Operations()


class Limited(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=1, le=10080)] = 500


class Paged(Limited):
    cursor: str = ""
    # Lists the retired workers instead of the others.
    retired: bool = False


class Period(msgspec.Struct):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=366 * 86400)] = 3600


class WorkerPage(msgspec.Struct):
    workers: list[Worker]
    next: str | None


class History(msgspec.Struct):
    history: list[Point]


class Incidents(msgspec.Struct):
    incidents: list[PastIncident]


class Timeline(msgspec.Struct):
    events: list[Event]


async def _known_id(request: web.Request) -> str:
    name = request.match_info["id"]
    found(await request.app[CONTEXT].read(workers.exists, name), "worker")
    return name


@operations.add("GET /workers", "read", query=Paged)
async def list_workers(request: web.Request) -> WorkerPage:
    """Lists workers in order of id, one page at a time."""
    asked, context = query_of(request, Paged), request.app[CONTEXT]
    survey = await context.survey()

    def read(connection: Connection) -> WorkerPage:
        views = workers.page(
            connection, time.time(), asked.cursor, asked.limit + 1, is_retired=asked.retired
        )
        page = views[: asked.limit]
        survey.add_comparisons([] if asked.retired else page)
        cursor = page[-1].id if len(views) > len(page) else None
        return WorkerPage(workers.load_full(connection, page), cursor)

    return await context.read(read)


@operations.add("GET /workers/{id}", "read")
async def get_worker(request: web.Request) -> Worker:
    """Returns one worker with its latest status."""
    survey = await request.app[CONTEXT].survey()

    def read(connection: Connection) -> list[Worker]:
        worker = workers.one(connection, survey, request.match_info["id"], time.time())
        return workers.load_full(connection, [worker] if worker else [])

    found(listed := await request.app[CONTEXT].read(read), "worker")
    return listed[0]


@operations.add("GET /workers/{id}/history", "read", query=Limited)
async def get_history(request: web.Request) -> History:
    """Lists a worker's per-minute history, oldest first."""
    name, limit = await _known_id(request), query_of(request, Limited).limit
    return History(await request.app[CONTEXT].read(history.points, name, limit))


@operations.add("GET /workers/{id}/series", "read", query=Period)
async def get_worker_series(request: web.Request) -> Series:
    """Returns a worker's figures for each minute, or for each 15 minutes beyond a day."""
    name, seconds = await _known_id(request), query_of(request, Period).seconds
    context = request.app[CONTEXT]
    days = context.settings.history_days
    return await context.read(series.read, "worker", name, seconds, time.time(), days)


@operations.add("GET /workers/{id}/incidents", "read", query=Limited)
async def get_incidents(request: web.Request) -> Incidents:
    """Lists a worker's incidents, newest first."""
    name, limit = await _known_id(request), query_of(request, Limited).limit
    return Incidents(await request.app[CONTEXT].read(history.incidents_of, name, limit))


@operations.add("GET /workers/{id}/timeline", "read", query=Limited)
async def get_timeline(request: web.Request) -> Timeline:
    """Lists a worker's starts, health changes, incidents and calibrations, newest first."""
    name, limit = await _known_id(request), query_of(request, Limited).limit
    return Timeline(await request.app[CONTEXT].read(history.timeline, name, limit))


@operations.add("POST /workers/{id}/recalibrate", "admin")
async def recalibrate(request: web.Request) -> None:
    """Asks the worker to calibrate again. Its --calibrate setting decides whether and when."""
    await request.app[CONTEXT].write(
        commands.ask_to_recalibrate, await _known_id(request), time.time()
    )


@operations.add("POST /workers/{id}/retire", "admin")
async def retire(request: web.Request) -> None:
    """Removes the worker from the fleet's lists, weights, comparisons and alerts."""
    await request.app[CONTEXT].write(retirement.retire, await _known_id(request), time.time())


@operations.add("POST /workers/{id}/restore", "admin")
async def restore(request: web.Request) -> None:
    """Returns a retired worker to the fleet."""
    await request.app[CONTEXT].write(retirement.retire, await _known_id(request), None)
