"""The dashboard."""

import functools
import time
from collections.abc import Awaitable, Callable

import jinja2
from aiohttp import web

from agent.control.context import CONTEXT
from agent.control.records import Worker
from agent.core import wording
from agent.core.health import NEEDS_ACTION, SERVING
from parsers.registry import BACKENDS

_Handler = Callable[[web.Request], Awaitable[web.Response]]
routes = web.RouteTableDef()
_SHOWN_INCIDENTS = 20

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("agent.control"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(duration=wording.duration, number=wording.number)
_templates.globals.update(
    wording=wording,
    engine_titles={name: row.title for name, row in BACKENDS.items()},
    needs_action=NEEDS_ACTION,
)


def _page(template: str, status: int = 200, **values: object) -> web.Response:
    text = _templates.get_template(template).render(now=time.time(), **values)
    return web.Response(text=text, status=status, content_type="text/html")


def _signed_in(handler: _Handler) -> _Handler:
    @functools.wraps(handler)
    async def guarded(request: web.Request) -> web.Response:
        tokens, given = request.app[CONTEXT].tokens, request.query.get("token")
        if given is not None and tokens.is_admin(given):
            response = await handler(request)
            tokens.sign_in(request, response)
            return response
        if tokens.is_signed_in(request):
            return await handler(request)
        return _page("sign_in.html", 401, refused=given is not None)

    return guarded


@routes.post("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    tokens = request.app[CONTEXT].tokens
    if not tokens.is_admin(str((await request.post()).get("token", ""))):
        return _page("sign_in.html", 401, refused=True)
    response = web.Response(status=303, headers={"Location": "/"})
    tokens.sign_in(request, response)
    return response


@routes.get("/")
@_signed_in
async def fleet(request: web.Request) -> web.Response:
    workers = await request.app[CONTEXT].ask(lambda store: store.workers(time.time()))
    troubled = [each for each in workers if each.status.health.state in NEEDS_ACTION]
    troubled.sort(key=lambda each: NEEDS_ACTION.index(each.status.health.state))
    serving = [each for each in workers if each.status.health.state in SERVING]
    rates = [rate for each in serving if (rate := _sustained_rate(each)) is not None]
    return _page(
        "fleet.html",
        workers=workers,
        troubled=troubled,
        serving_count=len(serving),
        sustained=sum(rates) if rates else None,
        origin=request.url.origin(),
    )


@routes.get("/workers/{id}")
@_signed_in
async def worker(request: web.Request) -> web.Response:
    name, context = request.match_info["id"], request.app[CONTEXT]
    found = await context.ask(lambda store: store.worker(name, time.time()))
    if found is None:
        return _page("no_worker.html", 404, name=name)
    incidents = await context.ask(lambda store: store.incidents(name, _SHOWN_INCIDENTS))
    return _page("worker.html", worker=found, incidents=incidents)


def _sustained_rate(worker: Worker) -> float | None:
    result = worker.status.calibration
    held = result.sustained if result and not result.stale else None
    return held.output_tokens_per_second if held else None
