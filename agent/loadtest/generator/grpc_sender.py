"""Sends requests straight to RTP-LLM's gRPC servers, past its frontend."""

import itertools
import secrets
import time
from urllib.parse import urlsplit

import aiohttp
import grpc

from agent.engines.dialect import tokens_in
from agent.engines.generation import Ask
from agent.engines.rtp_llm import grpc_messages
from agent.loadtest.generator.http_sender import open_session
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.target import Target
from agent.net.addresses import Address

_KINDS = {
    grpc.StatusCode.CANCELLED: "cancelled",
    grpc.StatusCode.DEADLINE_EXCEEDED: "timeout",
    grpc.StatusCode.OUT_OF_RANGE: "invalid_request",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    grpc.StatusCode.UNAVAILABLE: "connection",
}
_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))


class GrpcSender:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = open_session(target)
        frontend = urlsplit(target.url)
        first_rank = Address(frontend.hostname or "", (frontend.port or 80) + 1)
        addresses = target.grpc_addresses or [str(first_rank)]
        self._channels = [grpc.aio.insecure_channel(each, _OPTIONS) for each in addresses]
        # Consecutive, so that replicas take turns, and far from any other client's.
        self._ids = itertools.count(secrets.randbits(62))

    async def aclose(self) -> None:
        await self._session.close()
        for channel in self._channels:
            await channel.close()

    async def send(self, ask: Ask, due: float | None, reply: Reply) -> None:
        tokens, timeout = await self._tokenize(ask.prompt), self._target.timeout
        request_id = next(self._ids)
        request = grpc_messages.encode_request(request_id, tokens, ask, timeout)
        await reply.begin(due)
        if not tokens:
            reply.error = "tokenize"
            return
        channel = self._channels[request_id % len(self._channels)]
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = channel.unary_stream(grpc_messages.PATH)
        call = method(request, timeout=timeout)
        try:
            async for message in call:
                now = time.monotonic() if ask.sampling.stream else None
                reply.take(grpc_messages.read_reply(message, reply.output_tokens or 0), now)
        except grpc.aio.AioRpcError as error:
            detail = error.trailing_metadata().get(grpc_messages.ERROR_TRAILER)
            named = grpc_messages.kind_of_detail(detail) if isinstance(detail, bytes) else None
            reply.error = named or _KINDS.get(error.code(), "server_error")
        except ValueError:
            reply.error = "malformed"
        finally:
            call.cancel()  # or the engine would go on generating for nobody

    async def _tokenize(self, prompt: str) -> list[int]:
        url = f"{self._target.url}/tokenize"
        try:
            async with self._session.post(url, json={"prompt": prompt}) as response:
                tokens = tokens_in(await response.json(content_type=None))
        except (aiohttp.ClientError, OSError, ValueError):
            return []
        return tokens if all(type(token) is int for token in tokens) else []
