"""What the dashboard's forms do."""

import time
from typing import TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import web

from agent.control.context import CONTEXT
from agent.control.dashboard.pages import join_line, render_manage
from agent.control.dashboard.rendering import page
from agent.control.dashboard.session import admin_only, see
from agent.control.storage import commands, retirement, silences, tokens

routes = web.RouteTableDef()
_Shape = TypeVar("_Shape")
_HOUR = 3600


async def _form(request: web.Request, shape: type[_Shape]) -> _Shape | None:
    try:
        return msgspec.convert(dict(await request.post()), shape, strict=False)
    except msgspec.ValidationError:
        return None


def _worker_path(request: web.Request) -> str:
    return f"/workers/{quote(request.match_info['id'], safe='')}"


@routes.post("/calibration/{action:pause|resume}")
@admin_only
async def pause(request: web.Request) -> web.Response:
    paused = request.match_info["action"] == "pause"
    await request.app[CONTEXT].write(commands.pause_calibration, paused)
    return see("/manage")


@routes.get("/workers/{id}/retire")
@admin_only
async def confirm_retirement(request: web.Request) -> web.Response:
    return page(
        request,
        "confirm.html",
        question=f"Retire {request.match_info['id']}?",
        effect="It gets no routing weight, its alerts are resolved, and it leaves the lists and "
        "comparisons. It stays retired until you restore it, or until a sidecar with a new state "
        "folder reports under this id.",
        button="Retire",
        back=_worker_path(request),
    )


@routes.post("/workers/{id}/{action:recalibrate|cancel-recalibration|retire|restore|silence}")
@admin_only
async def act_on_worker(request: web.Request) -> web.Response:
    context, name, now = request.app[CONTEXT], request.match_info["id"], time.time()
    match request.match_info["action"]:
        case "recalibrate":
            await context.write(commands.ask_to_recalibrate, name, now)
        case "cancel-recalibration":
            await context.write(commands.cancel_recalibration, name)
        case "silence":
            await context.write(silences.add_or_extend, silences.WantedSilence(name, _HOUR), now)
        case action:
            await context.write(retirement.retire, name, now if action == "retire" else None)
    return see(_worker_path(request))


@routes.post("/silences")
@admin_only
async def add_silence(request: web.Request) -> web.Response:
    context, now = request.app[CONTEXT], time.time()
    if (wanted := await _form(request, silences.WantedSilence)) is None:
        problem = "A silence needs a worker's id or a label as KEY=VALUE, and at most a year."
        return await request.app[CONTEXT].read(render_manage, request, problem)
    views = (await context.survey()).views
    draft = silences.Silence("", wanted.match, now, wanted.comment)
    if not (any(map(draft.covers, views)) or "anyway" in await request.post()):
        suggestions = silences.suggestions(wanted.match, views)
        return page(request, "unmatched.html", 422, wanted=wanted, suggestions=suggestions)
    saved = await context.write(silences.add_or_extend, wanted, now)
    has_kept_longer = saved.until > now + wanted.seconds + 1
    return see(f"/manage?kept={saved.id}" if has_kept_longer else "/manage")


@routes.post("/silences/{silence}/end")
@routes.post("/workers/{id}/silences/{silence}/end")
@admin_only
async def end_silence(request: web.Request) -> web.Response:
    await request.app[CONTEXT].write(silences.remove, request.match_info["silence"])
    return see(_worker_path(request) if "id" in request.match_info else "/manage")


@routes.post("/tokens")
@admin_only
async def issue_token(request: web.Request) -> web.Response:
    if (wanted := await _form(request, tokens.WantedToken)) is None:
        problem = (
            "A worker's id is 1 to 128 letters, digits, dots, dashes or underscores, "
            "and is not made of dots alone."
        )
        return await request.app[CONTEXT].read(render_manage, request, problem)
    made = await request.app[CONTEXT].write(tokens.issue, wanted.worker, time.time())
    line = join_line(request, made.token, made.worker)
    return page(request, "token.html", worker=made.worker, join_line=line)


@routes.get("/tokens/{id}/revoke")
@admin_only
async def confirm_revocation(request: web.Request) -> web.Response:
    listed = await request.app[CONTEXT].read(tokens.listed)
    token = next((each for each in listed if each.id == request.match_info["id"]), None)
    if token is None:
        return see("/manage")
    return page(
        request,
        "confirm.html",
        question=f"Revoke this token of {token.worker}?",
        effect="A sidecar that uses it can no longer report. This cannot be undone.",
        button="Revoke",
        back="/manage",
    )


@routes.post("/tokens/{id}/revoke")
@admin_only
async def revoke_token(request: web.Request) -> web.Response:
    await request.app[CONTEXT].write(tokens.revoke, request.match_info["id"], time.time())
    return see("/manage")


# A form's address stays in the browser when its answer is a page, and a reload asks for it.
@routes.get("/{form:tokens|silences|silences/[^/]+/end|calibration/pause|calibration/resume}")
async def back_to_manage(_: web.Request) -> web.Response:
    return see("/manage")


@routes.get("/workers/{id}/{action:recalibrate|cancel-recalibration|restore|silence}")
@routes.get("/workers/{id}/silences/{silence}/end")
async def back_to_worker(request: web.Request) -> web.Response:
    return see(_worker_path(request))


@routes.get("/sign-out")
async def back_to_fleet(_: web.Request) -> web.Response:
    return see("/")
