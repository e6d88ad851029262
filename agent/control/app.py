"""Puts the server together and runs it."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from sqlalchemy.exc import OperationalError

from agent.control import api, pages
from agent.control.auth import Tokens
from agent.control.context import CONTEXT, Context
from agent.control.store import Store

LARGEST_BODY = 8 * 1024 * 1024
_PRUNE_INTERVAL = 600.0
_HEADERS = {
    # Log text is escaped; should that ever fail, no script of its own could run.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(store: Store, tokens: Tokens) -> web.Application:
    app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_database_errors])
    app[CONTEXT] = Context(store, tokens)
    app.add_routes([*api.routes, *pages.routes, web.get("/healthz", _healthz)])
    app.router.add_static("/static", Path(__file__).with_name("static"))
    app.on_response_prepare.append(_add_headers)
    app.cleanup_ctx.append(_housekeeping)
    return app


def run_server(listener: socket.socket, store: Store, tokens: Tokens) -> None:
    # No access log: the sign-in link has the token in it.
    web.run_app(
        make_app(store, tokens), sock=listener, print=None, access_log=None, shutdown_timeout=2
    )


async def _healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@web.middleware
async def _database_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """With a full disk, say, sidecars are told to keep their reports."""
    try:
        return await handler(request)
    except OperationalError as error:
        print(f"enginewatch: the database failed: {error.orig}.", file=sys.stderr)
        raise api.refusal(web.HTTPServiceUnavailable, "the database is unavailable") from error


async def _housekeeping(app: web.Application) -> AsyncIterator[None]:
    async def prune() -> None:
        while True:
            with contextlib.suppress(OperationalError):
                await app[CONTEXT].ask(lambda store: store.prune(time.time()))
            await asyncio.sleep(_PRUNE_INTERVAL)

    task = asyncio.create_task(prune())
    yield
    task.cancel()
    app[CONTEXT].close()
