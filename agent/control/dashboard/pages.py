"""The pages that show the fleet. Each is read and rendered off the thread that takes reports."""

import time

from aiohttp import web
from msgspec.structs import replace
from sqlalchemy import Connection

from agent.control import overview
from agent.control.alerting import alerts
from agent.control.context import CONTEXT
from agent.control.dashboard import charts, table
from agent.control.dashboard.rendering import ROLE, page
from agent.control.dashboard.session import signed_in
from agent.control.dashboard.snapshots import SNAPSHOTS
from agent.control.fleet.views import WorkerView
from agent.control.storage import commands, silences, tokens, workers
from agent.render.pages import PLOTLY, STATIC

routes = web.RouteTableDef()
_INCIDENT_PERIODS = {"24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400, "90d": 90 * 86400}


def join_line(request: web.Request, token: str | None = None, worker: str | None = None) -> str:
    """Empty for a reader, since it can hold the token that workers report with."""
    settings = request.app[CONTEXT].settings
    if request[ROLE] != "admin":
        return ""
    shown = token or (settings.tokens.report if settings.tokens.made_report else None) or "…"
    is_secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
    origin = settings.public_url or f"{'https' if is_secure else 'http'}://{request.host}"
    named = f" --id {worker}" if worker else ""
    return (
        f"ENGINEWATCH_TOKEN={shown} enginewatch run --log ENGINE.log --control-url {origin}{named}"
    )


def _in_service(connection: Connection, request: web.Request, now: float) -> list[WorkerView]:
    return request.app[CONTEXT].surveyor.current(connection, now).views


def _selection(
    connection: Connection, request: web.Request, views: list[WorkerView], now: float, **fixed: str
) -> table.Selection:
    query = {name: value for name, value in request.query.items() if name != "token"} | fixed
    past = []
    if query.get("q") or query.get("cause"):
        past = overview.incident_cases(connection, views, now - overview.INCIDENT_SECONDS, now)
    if query.get("health") == "retired":
        views = list(workers.retired(connection, now).values())
    return table.Selection(views, query, past, workers.has_retired(connection))


@routes.get("/")
@signed_in
async def fleet_page(request: web.Request) -> web.Response:
    def render(connection: Connection) -> web.Response:
        snapshot = request.app[SNAPSHOTS].for_page(connection, now := time.time())
        views, rows = snapshot.views, snapshot.table
        if request.query.keys() - {"token"}:
            rows = table.build(_selection(connection, request, views, snapshot.time))
        slow = sorted(
            (worker for worker in views if worker.standing and worker.standing.slow),
            key=lambda worker: -((worker.standing and worker.standing.usd_lost_per_day) or 0),
        )
        return page(
            request,
            "fleet.html",
            is_empty=not views,
            now=snapshot.time,
            age=now - snapshot.time,
            fleet=snapshot.verdicts,
            slow=slow,
            findings=[
                (each, each.findings[0])
                for each in views
                if each.findings and not each.digest.trouble
            ],
            table=rows,
            is_paused=commands.is_calibration_paused(connection),
            join_line=join_line(request),
        )

    return await request.app[CONTEXT].read(render)


@routes.get("/workers.csv")
@signed_in
async def fleet_csv(request: web.Request) -> web.Response:
    def render(connection: Connection) -> str:
        views = _in_service(connection, request, now := time.time())
        return table.as_csv(table.select(_selection(connection, request, views, now)))

    return web.Response(text=await request.app[CONTEXT].read(render), content_type="text/csv")


@routes.get("/model")
@signed_in
async def model_page(request: web.Request) -> web.Response:
    """The name is in the query, since it may be a path such as /models/../a.gguf."""
    name, period = request.query.get("name", ""), request.query.get("period")
    context = request.app[CONTEXT]
    days = context.settings.history_days
    survey = await context.survey()
    models = survey.named(name)
    model = models[0] if len(models) == 1 else None
    if model and model.model:
        name = model.model
        model = replace(model, latency=(await context.latencies(survey)).get(name, {}))

    def render(connection: Connection) -> web.Response:
        members, now = list(survey.members.get(name, ())), time.time()
        ids = [each.id for each in members]
        history = charts.history(connection, "model", name, ids, period, now, days)
        if not (members or history.charts):
            return page(request, "problem.html", 404, problem="No worker has reported this model.")
        shown = table.build(_selection(connection, request, members, now, model=name))
        del shown.choices["model"]
        return page(
            request,
            "model.html",
            name=name,
            model=model,
            findings=[(each, finding) for each in members for finding in each.findings],
            periods=charts.PERIODS,
            history=history,
            table=shown,
        )

    return await request.app[CONTEXT].read(render)


@routes.get("/incidents")
@signed_in
async def incidents_page(request: web.Request) -> web.Response:
    settings, cause = request.app[CONTEXT].settings, request.query.get("cause")
    period = asked if (asked := request.query.get("period", "")) in _INCIDENT_PERIODS else "24h"

    def render(connection: Connection) -> web.Response:
        views = _in_service(connection, request, now := time.time())
        groups = overview.incident_groups(connection, views, now - _INCIDENT_PERIODS[period], now)
        return page(
            request,
            "incidents.html",
            groups=[each for each in groups if cause in (None, each.cause)],
            cause=cause,
            period=period,
            periods=_INCIDENT_PERIODS,
            alerts=alerts.listed(connection),
            has_receivers=bool(settings.receivers),
        )

    return await request.app[CONTEXT].read(render)


@routes.get("/manage")
@signed_in
async def manage_page(request: web.Request) -> web.Response:
    def render(connection: Connection) -> web.Response:
        active = silences.active(connection, now := time.time())
        views = _in_service(connection, request, now) if active else []
        return page(
            request,
            "manage.html",
            is_paused=commands.is_calibration_paused(connection),
            silences=[silences.with_matches(each, views) for each in active],
            tokens=tokens.listed(connection),
            join_line=request.app[CONTEXT].settings.tokens.report and join_line(request),
        )

    return await request.app[CONTEXT].read(render)


@routes.get("/static/plotly.js")
async def plotly(_: web.Request) -> web.FileResponse:
    return web.FileResponse(str(PLOTLY), headers={"Cache-Control": "max-age=86400"})


routes.static("/static", STATIC)
