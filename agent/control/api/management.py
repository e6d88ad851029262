"""Routes for tokens, alerts, silences and the pause of calibration."""

import time

import msgspec
from aiohttp import web
from sqlalchemy import Connection

from agent.control.alerting import alerts
from agent.control.alerting.records import Alert
from agent.control.api.operations import Operations, body_of, found
from agent.control.context import CONTEXT
from agent.control.storage import commands, silences, tokens
from agent.control.storage.silences import Silence, WantedSilence
from agent.control.storage.tokens import IssuedToken, WantedToken, WorkerToken

operations = Operations()


class WorkerTokens(msgspec.Struct):
    tokens: list[WorkerToken]


class Alerts(msgspec.Struct):
    alerts: list[Alert]


class Silences(msgspec.Struct):
    silences: list[Silence]


class Pause(msgspec.Struct):
    paused: bool


@operations.add("GET /tokens", "admin")
async def list_tokens(request: web.Request) -> WorkerTokens:
    """Lists the per-worker tokens, without their secrets."""
    return WorkerTokens(await request.app[CONTEXT].read(tokens.listed))


@operations.add("POST /tokens", "admin", body=WantedToken)
async def issue_token(request: web.Request) -> IssuedToken:
    """Creates a token that can report as one worker only. The server stores only its hash."""
    wanted = await body_of(request, WantedToken)
    return await request.app[CONTEXT].write(tokens.issue, wanted.worker, time.time())


@operations.add("DELETE /tokens/{id}", "admin")
async def revoke_token(request: web.Request) -> None:
    """Revokes a token immediately, on every replica."""
    found(
        await request.app[CONTEXT].write(tokens.revoke, request.match_info["id"], time.time()),
        "token",
    )


@operations.add("GET /alerts", "read")
async def list_alerts(request: web.Request) -> Alerts:
    """Lists the open alerts."""
    return Alerts(await request.app[CONTEXT].read(alerts.listed))


@operations.add("GET /silences", "read")
async def list_silences(request: web.Request) -> Silences:
    """Lists the active silences, each with the workers that it matches."""
    context = request.app[CONTEXT]
    views = (await context.survey()).views

    def read(connection: Connection) -> list[Silence]:
        active = silences.active(connection, time.time())
        return [silences.with_matches(each, views) for each in active]

    return Silences(await context.read(read))


@operations.add("POST /silences", "admin", body=WantedSilence)
async def add_silence(request: web.Request) -> Silence:
    """Mutes the alerts of matching workers for a period."""
    wanted = await body_of(request, WantedSilence)
    context, now = request.app[CONTEXT], time.time()
    made = await context.write(silences.add, wanted, now)
    return silences.with_matches(made, (await context.survey()).views)


@operations.add("DELETE /silences/{id}", "admin")
async def end_silence(request: web.Request) -> None:
    """Ends a silence. Alerts that it muted are sent if they are still firing."""
    found(await request.app[CONTEXT].write(silences.remove, request.match_info["id"]), "silence")


@operations.add("GET /calibration", "read")
async def get_pause(request: web.Request) -> Pause:
    """Returns whether calibration is paused for the whole fleet."""
    return Pause(await request.app[CONTEXT].read(commands.is_calibration_paused))


@operations.add("PUT /calibration", "admin", body=Pause)
async def set_pause(request: web.Request) -> Pause:
    """Pauses or resumes calibration for the whole fleet."""
    wanted = await body_of(request, Pause)
    await request.app[CONTEXT].write(commands.pause_calibration, wanted.paused)
    return wanted
