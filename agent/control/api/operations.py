"""Declares an API route once, for the router, its token check and the OpenAPI document."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from agent.control.auth import Caller, Role, refusal, require
from agent.control.limits import BODY_SECONDS, MAX_BODY

_Shape = TypeVar("_Shape")
_Action = Callable[[web.Request], Awaitable[object]]
CALLER = web.RequestKey("caller", Caller)


class Operation(NamedTuple):
    method: str
    path: str
    role: Role
    action: _Action
    query: type[msgspec.Struct] | None
    body: type[msgspec.Struct] | None

    @property
    def handler(self) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            request[CALLER] = await require(request, self.role)
            answer = await self.action(request)
            if answer is None:
                return web.Response(status=204)
            if isinstance(answer, str):
                return web.Response(text=answer)
            return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

        return handle


class Operations(list[Operation]):
    def add(
        self,
        route: str,
        role: Role,
        query: type[msgspec.Struct] | None = None,
        body: type[msgspec.Struct] | None = None,
    ) -> Callable[[_Action], _Action]:
        """The action's docstring is the summary, and its return type the reply's schema."""
        method, path = route.split()

        def register(action: _Action) -> _Action:
            self.append(Operation(method, f"/api/v1{path}", role, action, query, body))
            return action

        return register


def query_of(request: web.Request, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(dict(request.query), shape, strict=False)
    except msgspec.ValidationError as error:
        raise refusal(web.HTTPBadRequest, f"The query is invalid: {error}") from error


async def body_of(request: web.Request, shape: type[_Shape]) -> _Shape:
    return decoded(await read_body(request), shape)


def decoded(body: bytes, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise refusal(web.HTTPBadRequest, f"The body is invalid: {error}") from error


async def read_body(request: web.BaseRequest) -> bytes:
    """`request.read` would keep the body for as long as a sidecar's connection is idle."""
    _check_size(request.content_length or 0)
    content = request.content
    try:
        body = content.read_nowait()
        if content.at_eof():
            _check_size(len(body))
            return body
        whole = bytearray(body)
        async with asyncio.timeout(BODY_SECONDS):
            while chunk := await content.readany():
                whole += chunk
                _check_size(len(whole))
        return bytes(whole)
    except TimeoutError as error:
        raise refusal(web.HTTPRequestTimeout, "The body took too long to arrive.") from error
    except (web.RequestPayloadError, ConnectionError) as error:
        raise refusal(web.HTTPBadRequest, "The body is truncated or badly compressed.") from error


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        reason = f"The body is larger than {MAX_BODY:,} bytes, before or after decompression."
        raise refusal(functools.partial(web.HTTPRequestEntityTooLarge, MAX_BODY, size), reason)


def found(thing: Any, what: str) -> None:
    if not thing:
        raise refusal(web.HTTPNotFound, f"There is no {what} with this id.")
