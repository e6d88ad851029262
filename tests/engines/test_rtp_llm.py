"""RTP-LLM's routes, against a real grpcio server that plays scripted bytes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web

from agent.engines.generation import Ask
from agent.engines.rtp_llm.grpc_messages import ERROR_TRAILER, MESSAGES, encode_request
from tests.loadtest.support import send_one
from tests.support.programs import ENGINEWATCH, PATIENCE, free_port

# Made with protoc from the schemas of 2025-05 and 2026-08.
OLDER_REPLY = bytes.fromhex("080712100801120c0890a10f1803300260c0b802")
NEWER_REPLY = bytes.fromhex("080712110a0101120c0890a10f1803300260c0b802")
LACK_OF_MEMORY = bytes.fromhex("08da0412084c41434b204d454d")
REQUEST = "080712040102ac02221e0802100120022801350000803f3d0000803f450000803f980101a001e807"
UNFINISHED = MESSAGES["Reply"](outputs=[{"aux": [{"output_len": 1}]}]).SerializeToString()


@pytest.fixture
def frontend(servers):
    async def handler(request):
        documents = {"/worker_status": {"alive": True}, "/tokenize": {"token_ids": [1, 2, 300]}}
        return web.json_response(
            documents.get(request.path), status=200 if request.path in documents else 404
        )

    return servers.scripted(handler)


@pytest.fixture
def replica():
    started = []

    def start(generate):
        server = grpc.server(ThreadPoolExecutor(4))
        method = {"GenerateStreamCall": grpc.unary_stream_rpc_method_handler(generate)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("RpcService", method)]
        )
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        started.append(server)
        return address

    yield start
    for server in started:
        server.stop(0).wait()


def over_grpc(frontend, address, **target):
    return send_one(frontend, "rtp-llm", api="grpc", grpc_addresses=[address], **target)


def test_the_request_s_bytes():
    request = MESSAGES["Request"].FromString(encode_request(7, [1, 2, 300], Ask(None, [], 2), 1.0))
    for newer in ("ignore_eos", "do_sample", "reuse_cache", "enable_device_cache"):
        assert getattr(request.config, newer)
        request.config.ClearField(newer)
    assert request.SerializeToString().hex() == REQUEST


@pytest.mark.parametrize("last", [OLDER_REPLY, NEWER_REPLY])
def test_both_layouts_of_a_reply(frontend, replica, last):
    reply = over_grpc(frontend, replica(lambda *_: iter([UNFINISHED, UNFINISHED, last])))
    assert (reply.error, reply.prompt_tokens, reply.output_tokens) == (None, 3, 2)
    assert (len(reply.outputs), reply.timings) == (2, {"e2e": 0.25, "ttft": 0.04, "queue": 0})


@pytest.mark.parametrize(
    ("code", "detail", "kind"),
    [
        (grpc.StatusCode.INTERNAL, LACK_OF_MEMORY, "overloaded"),
        (grpc.StatusCode.INTERNAL, b"\x08\xdd\x04", "invalid_request"),
        (grpc.StatusCode.OUT_OF_RANGE, None, "invalid_request"),
        (grpc.StatusCode.INTERNAL, None, "server_error"),
    ],
)
def test_the_error_s_detail_comes_before_its_status(frontend, replica, code, detail, kind):
    def fail(_, context):
        yield UNFINISHED
        context.set_trailing_metadata([(ERROR_TRAILER, detail)] if detail else [])
        context.abort(code, "scripted")

    assert over_grpc(frontend, replica(fail)).error == kind


def test_streams_that_end_early_make_no_sense_or_never_start(frontend, replica):
    addresses = [replica(lambda *_: iter([UNFINISHED])), replica(lambda *_: iter([b"\xff"]))]
    errors = [over_grpc(frontend, each).error for each in (*addresses, f"127.0.0.1:{free_port()}")]
    assert errors == ["cut_short", "malformed", "connection"]


class Endless:
    def __init__(self):
        self.called, self.left = threading.Event(), threading.Event()

    def __call__(self, request, context):
        self.timeout_ms = MESSAGES["Request"].FromString(request).config.timeout_ms
        context.add_callback(self.left.set)
        self.called.set()
        yield UNFINISHED
        self.left.wait(PATIENCE)


def test_the_deadline_is_in_the_request_and_on_the_call(frontend, replica):
    endless = Endless()
    assert over_grpc(frontend, replica(endless), timeout=1.5).error == "timeout"
    assert (endless.timeout_ms, endless.left.wait(PATIENCE)) == (1500, True)


def test_a_stop_cancels_the_call(programs, frontend, replica):
    endless = Endless()
    options = ("--api", "grpc", "--grpc-address", replica(endless))
    running = programs.start(ENGINEWATCH, "bench", "--engine-url", frontend, *options)
    assert endless.called.wait(PATIENCE)
    assert (running.stop(), endless.left.wait(PATIENCE)) == (1, True)


def test_replicas_take_turns(programs, frontend, replica):
    ids = [[], []]

    def answering(seen):
        return lambda request, _: (
            seen.append(MESSAGES["Request"].FromString(request).id) or iter([NEWER_REPLY])
        )

    options = (
        "--api",
        "grpc",
        "--grpc-address",
        ",".join(replica(answering(each)) for each in ids),
    )
    done = programs.run("bench", "--engine-url", frontend, *options, "--requests", 6, "--json")
    assert json.loads(done.stdout)["runs"][0]["succeeded"] == 6
    assert [[number % 2 for number in seen] for seen in ids] == [[0] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("status", "last", "error"),
    [
        (200, {"response": "b", "finished": True, "aux_info": {"input_len": 9, "output_len": 2, "cost_time": 25.0}}, None),
        (200, {"error_code": 602, "message": "LACK MEM"}, "overloaded"),
        (500, {"error_code": 511, "message": "too long"}, "invalid_request"),
    ],
)  # fmt: skip
def test_its_own_http_route(servers, status, last, error):
    async def handler(request):
        assert (await request.json())["generate_config"]["min_new_tokens"] == 2
        events = ('{"response": "a", "finished": false}', json.dumps(last), "[done]")
        stream = "".join(f"data:{event}\r\n\r\n" for event in events)
        return web.Response(status=status, text=stream if status == 200 else json.dumps(last))

    reply = send_one(servers.scripted(handler), "rtp-llm", api="native")
    assert reply.error == error
    assert error or (reply.output_tokens, reply.timings) == (2, {"e2e": 0.025})
