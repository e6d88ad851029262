"""Real engines' replies, played back by a local server."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from agent.calibration.load import open_session
from agent.calibration.request import send
from agent.engines.registry import DIALECTS
from agent.engines.sse import EventDecoder
from tests.support.logs import STREAMS


@pytest.fixture
def play(servers):
    def play(name, body=None):
        path = STREAMS / name
        meta = path.with_suffix(".meta.txt")
        status = int(re.search(r"HTTP/1.1 (\d+)", meta.read_text())[1]) if meta.exists() else 200

        async def reply(_):
            return web.Response(body=body or path.read_bytes(), status=status)

        async def ask(url):
            async with open_session(None) as session:
                return await send(session, url, DIALECTS[path.parent.name].routes[0], {})

        return asyncio.run(ask(servers.scripted(reply)))

    return play


@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    "name", ["completion-stream", "completion-stream-multibyte", "chat-stream"]
)
def test_counts_are_the_engine_s_own(play, backend, name):
    path = f"{backend}/{name}.body"
    last_event = re.findall(r"data: (\{.*)", (STREAMS / path).read_text())[-1]
    usage = json.loads(last_event)["usage"]
    reply = play(path)
    assert reply.error is None
    assert (reply.prompt_tokens, reply.output_tokens) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )


@pytest.mark.parametrize(("version", "prompt_tokens"), [("v1.1", None), ("v3.3", 3)])
def test_tgi_s_counts(play, version, prompt_tokens):
    reply = play(f"tgi/{version}-json-healthy.stream.sse")
    assert (reply.error, reply.prompt_tokens, reply.output_tokens) == (None, prompt_tokens, 8)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("vllm/engine-dead-stream.body", "server_error"),
        ("vllm/error-overlong-stream.body", "invalid_request"),
        ("vllm/error-engine-dead.body", "server_error"),
        ("vllm/sigterm-mid-request-stream.body", "cut_short"),
        ("llamacpp/error-kv-full-stream.body", "server_error"),
        ("llamacpp/fail-killed-mid-request-stream.body", "cut_short"),
        ("tgi/v3.3-json-healthy.stream-empty-input.sse", "server_error"),
        ("tgi/v1.1-json-shard-killed.victim-stream.sse", "server_error"),
    ],
)
def test_failures_inside_and_outside_http_200(play, name, error):
    assert play(name).error == error


@pytest.mark.parametrize(
    "body", [b"data: {broken\n\n", b'data: {"choices": 7}\n\n', b"data: []\n\n"]
)
def test_a_stream_of_something_else_is_malformed(play, body):
    assert play("vllm/chat-stream.body", body).error == "malformed"


@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
def test_a_role_alone_is_no_token(backend):
    first, second, *_ = EventDecoder().feed((STREAMS / backend / "chat-stream.body").read_bytes())
    read = DIALECTS[backend].routes[1].read_event
    assert (read(first).has_output, read(second).has_output) == (False, True)


def test_events_read_the_same_a_byte_at_a_time_and_without_the_space():
    data = (STREAMS / "tgi/v3.3-json-healthy.stream.sse").read_bytes()
    decoder, tight = (
        EventDecoder(),
        data.replace(b"data: ", b"data:").replace(b"}\n\n", b"}\r\n\r\n"),
    )
    bytewise = [event for byte in tight for event in decoder.feed(bytes([byte]))]
    assert bytewise == EventDecoder().feed(data)
    assert len(bytewise) == 8
