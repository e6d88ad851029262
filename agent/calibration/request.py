"""Sends one streamed request and times its reply."""

import time

import aiohttp
import msgspec
import orjson

from agent.engines.dialect import Json, Route
from agent.engines.sse import EventDecoder

_KINDS_BY_STATUS = {429: "overloaded", 503: "overloaded", 504: "timeout"}


class Reply(msgspec.Struct):
    """Times are on the monotonic clock."""

    sent: float
    ended: float = 0.0
    # When each chunk with output came. Chunks are not tokens: counts are the engine's.
    outputs: list[float] = []
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    http_status: int | None = None
    error: str | None = None

    @property
    def ttft(self) -> float | None:
        return self.outputs[0] - self.sent if self.outputs else None

    @property
    def tpot(self) -> float | None:
        if len(self.outputs) < 2 or not self.output_tokens or self.output_tokens < 2:
            return None
        return (self.outputs[-1] - self.outputs[0]) / (self.output_tokens - 1)


async def send(session: aiohttp.ClientSession, url: str, route: Route, body: Json) -> Reply:
    data = orjson.dumps(body)
    reply = Reply(sent=time.monotonic())
    try:
        async with session.post(url + route.path, data=data, allow_redirects=False) as response:
            status = reply.http_status = response.status
            if status == 200:
                await _read_stream(response, route, reply)
            else:
                fallback = "invalid_request" if 400 <= status < 500 else "server_error"
                reply.error = _KINDS_BY_STATUS.get(status, fallback)
    except (aiohttp.ClientError, OSError):
        reply.error = "connection"
    except (ValueError, AttributeError, LookupError, TypeError):  # not the JSON of this route
        reply.error = "malformed"
    reply.ended = time.monotonic()
    return reply


async def _read_stream(response: aiohttp.ClientResponse, route: Route, reply: Reply) -> None:
    decoder = EventDecoder()
    complete = False
    async for data in response.content.iter_any():
        now = time.monotonic()
        for event in decoder.feed(data):
            chunk = route.read_event(event)
            if chunk.failed:  # the status was 200 before the engine knew
                reply.error = "server_error"
                return
            if chunk.has_output:
                reply.outputs.append(now)
            complete |= chunk.is_last
            reply.prompt_tokens = chunk.prompt_tokens or reply.prompt_tokens
            reply.output_tokens = chunk.output_tokens or reply.output_tokens
    if not complete:
        reply.error = "cut_short"
