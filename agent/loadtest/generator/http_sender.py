"""Sends requests over HTTP and times their replies."""

import contextlib
import time
from collections.abc import Callable

import aiohttp
import orjson

from agent.engines.api_key import auth_headers
from agent.engines.catalog import ENGINES
from agent.engines.generation import HEADERS, Ask, Route, kind_of_status
from agent.engines.sse import EventDecoder, decode_object
from agent.engines.transport import tls_context
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.target import Target

_NO_SUCH_ROUTE = (404, 405, 501)
_NOT_THIS_ROUTES_JSON = (ValueError, AttributeError, LookupError, TypeError)
_MAX_ERROR = 65536
# Well below the 5 s after which uvicorn closes an idle connection.
_KEEP_CONNECTION = 1.0


def open_session(target: Target) -> aiohttp.ClientSession:
    is_secure = target.url.startswith("https:")
    keeps = ENGINES[target.engine.backend].keeps_connections or is_secure
    return aiohttp.ClientSession(
        # The default pool would queue requests above 100 and report the wait as the engine's.
        connector=aiohttp.TCPConnector(
            limit=0,
            force_close=not keeps,
            keepalive_timeout=_KEEP_CONNECTION if keeps else None,
            ssl=tls_context(verify=target.verify) if is_secure else True,
        ),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=target.timeout),
    )


class HttpSender:
    def __init__(self, target: Target, before_each: Callable[[], None] = lambda: None) -> None:
        self._url = target.url
        self._before_each = before_each
        self._routes = target.routes
        self._api_key = target.api_key
        self._session = open_session(target)

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, ask: Ask, due: float | None, reply: Reply) -> None:
        """Until a route has answered, one that the engine lacks gives way to the next."""
        for route in (routes := self._routes):
            await self._post(route, ask, due, reply)
            if reply.http_status not in _NO_SUCH_ROUTE:
                if reply.error is None:
                    self._routes = [route]
                return
            if route is not routes[-1]:
                reply.error = None

    async def _post(self, route: Route, ask: Ask, due: float | None, reply: Reply) -> None:
        streams = ask.sampling.stream and route.product == "tokens"
        url = self._url + (route.path if streams else route.unstreamed_path or route.path)
        data = orjson.dumps(route.body(ask))
        self._before_each()
        await reply.begin(due)
        reply.http_status = None
        try:
            async with self._session.post(
                url, data=data, headers=auth_headers(self._api_key), allow_redirects=False
            ) as response:
                reply.http_status = response.status
                if response.status != 200:
                    await _read_refusal(response, route, reply)
                elif streams:
                    await _read_stream(response, route, reply)
                else:
                    headers = {name.lower(): value for name, value in response.headers.items()}
                    whole = decode_object(await response.read())
                    reply.take(route.read_event({**whole, HEADERS: headers}), None)
        except TimeoutError:
            reply.error = "timeout"
        except (aiohttp.ClientError, OSError):
            reply.error = reply.error or ("cut_short" if reply.outputs else "connection")
        except _NOT_THIS_ROUTES_JSON:
            reply.error = "malformed"


async def _read_refusal(response: aiohttp.ClientResponse, route: Route, reply: Reply) -> None:
    reply.error = kind_of_status(response.status)
    with contextlib.suppress(*_NOT_THIS_ROUTES_JSON):
        named = route.read_event(decode_object(await response.content.read(_MAX_ERROR))).error
        if named not in (None, "server_error"):
            reply.error = named


async def _read_stream(response: aiohttp.ClientResponse, route: Route, reply: Reply) -> None:
    decoder = EventDecoder()
    while data := await response.content.readany():
        now = time.monotonic()
        for event in decoder.feed(data):
            reply.take(route.read_event(event), now)
        if reply.error:  # the status was 200 before the engine knew
            return
    for event in decoder.feed(b"\n"):  # a server that ignored the wish for a stream, say
        reply.take(route.read_event(event), None)
