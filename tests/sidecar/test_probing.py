"""The sidecar probes the right server, and no reply can hang it or fill its memory."""

import asyncio
import json
import socket
import ssl
import threading
import time

import pytest
import trustme
from aiohttp import web
from msgspec.structs import replace

from agent.engines.client import EngineClient, EngineError, EngineHangsError
from agent.sidecar.loop import Sidecar
from agent.sidecar.settings import Secrets, Settings
from agent.tail.follower import Follower
from tests.support.engines import serving
from tests.support.logs import CORPUS, append, tgi_record, tgi_start, tgi_success
from tests.support.programs import free_port, wait_for
from tests.support.servers import ask

pytestmark = pytest.mark.slow

DERIVED = {"ENGINEWATCH_ENGINE_URL": ""}
INFO = {"model_id": "acme/chat", "max_total_tokens": 2048, "max_concurrent_requests": 8}


class ScriptedTgi:
    def __init__(self, servers, host="127.0.0.1", tls=None, info=INFO):
        self.info, self.status, self.paths, self.health_hangs = info, 200, [], False
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        self.port = int(servers.app(app, host, tls).rpartition(":")[2])

    async def _answer(self, request):
        self.paths.append(request.path)
        if request.path == "/health":
            while self.health_hangs:
                await asyncio.sleep(0.05)
            return web.Response(status=404 if self.status == 404 else 200)
        if request.method == "POST":
            event = '{"token": {"text": "a"}, "generated_text": "a", "details": {"generated_tokens": 2, "input_length": 9}}'
            await asyncio.sleep(0.2)
            return web.Response(text=f"data: {event}\n\n")
        return web.json_response(self.info, status=self.status)

    def watch(self, programs, *options, calibrate="never", env=DERIVED):
        append(log := programs.folder / "engine.log", tgi_start(self.port))
        return programs.sidecar("--log", log, "--calibrate", calibrate, *options, env=env)


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


@pytest.mark.parametrize("address", ["given", "logged", "dead"])
def test_the_health_route_gives_the_verdict_while_a_long_log_is_read(
    servers, tmp_path, monkeypatch, address
):
    engine, is_long = ScriptedTgi(servers), threading.Event()
    crash = tgi_record("Webserver Crashed", "ERROR")
    append(log := tmp_path / "engine.log", [*tgi_start(engine.port), tgi_success(), crash])

    def poll(follower, real_poll=Follower.poll):
        has_more = not is_long.wait(0.01)
        return replace(real_poll(follower), more=has_more)

    monkeypatch.setattr(Follower, "poll", poll)
    (tmp_path / "state").mkdir()
    port = free_port() if address == "dead" else engine.port
    url = None if address == "logged" else f"http://127.0.0.1:{port}"
    settings = Settings(logs=[str(log)], state_dir=str(tmp_path / "state"), engine_url=url)
    sidecar = Sidecar(replace(settings, calibrate="never"), Secrets())
    (thread := threading.Thread(target=sidecar.run)).start()
    try:
        wait_for(lambda: sidecar.snapshot.health != "unknown")
        status = json.loads(sidecar.snapshot.status)
        assert (status["health"]["state"], sidecar.snapshot.ready) == (
            ("unreachable", False) if address == "dead" else ("ok", True)
        )
        assert "totals are still catching up" in status["health"]["reason"]
        assert (status["catching_up"], status["failure"]) == (True, None)
        append(log, [*tgi_start(engine.port), tgi_success()])
        is_long.set()
        wait_for(lambda: not json.loads(sidecar.snapshot.status)["catching_up"])
        status = json.loads(sidecar.snapshot.status)
        assert (status["starts"], status["requests"]["finished"]) == (2, 2)
    finally:
        is_long.set()
        sidecar.stop()
        thread.join()


def test_an_engine_on_another_local_address(programs, servers):
    engine = ScriptedTgi(servers, host="127.0.0.77")
    engine.watch(programs).until_health("ok")
    assert "/info" in engine.paths


def test_an_engine_on_https(programs, servers, tls):
    engine = ScriptedTgi(servers, tls=tls)
    sidecar = engine.watch(programs, calibrate="startup")
    sidecar.until(lambda _: "/generate_stream" in engine.paths)


def test_an_engine_with_a_private_ca(programs, servers, tls, tmp_path):
    engine = ScriptedTgi(servers, tls=tls)
    url = ("--engine-url", f"https://127.0.0.1:{engine.port}")
    distrustful = engine.watch(programs, *url)
    assert "--ca-file" in distrustful.until_health("unreachable")["health"]["reason"]
    distrustful.stop()
    sidecar = engine.watch(programs, *url, "--ca-file", tmp_path / "ca.pem", calibrate="startup")
    sidecar.until(lambda _: "/generate_stream" in engine.paths)


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        (INFO | {"model_id": "other/model"}, 200, "its model is other/model, not acme/chat"),
        ({"hello": "world"}, 200, "does not look like TGI"),
        (INFO, 404, "does not look like TGI"),
    ],
)
def test_another_server_on_the_log_s_port_is_neither_trusted_nor_loaded(
    programs, servers, info, status, words
):
    engine = ScriptedTgi(servers, info=info)
    engine.status = status
    sidecar = engine.watch(programs, calibrate="startup")
    assert words in sidecar.until_health("unreachable")["health"]["reason"]
    assert "/generate_stream" not in engine.paths


def test_a_calibration_that_the_log_does_not_show_is_abandoned(programs, servers):
    sidecar = ScriptedTgi(servers).watch(programs, calibrate="startup")
    status = sidecar.until(lambda status: "abandoned" in (status["calibration_note"] or ""))
    assert ("do not show in the log" in status["calibration_note"], status["calibration"]) == (
        True,
        None,
    )


def test_a_missing_key_is_a_warning_and_is_not_asked_again_at_once(programs, servers):
    engine = ScriptedTgi(servers)
    engine.status = 401
    sidecar = engine.watch(programs)
    status = sidecar.until(lambda status: engine.paths.count("/health") > 5 and status["warnings"])
    assert (status["health"]["state"], "ENGINE_API_KEY" in status["warnings"][0]) == ("ok", True)
    assert engine.paths.count("/metrics") < engine.paths.count("/health") / 2


def test_a_slow_health_route_is_no_outage_while_requests_finish(programs, servers):
    engine = ScriptedTgi(servers)
    sidecar = engine.watch(programs, "--stall-after", 8)
    sidecar.until_health("ok")
    engine.health_hangs, asked, states = True, engine.paths.count("/health"), set()

    def serve_on(status):
        append(programs.folder / "engine.log", [tgi_success()])
        states.add(status["health"]["state"])
        return engine.paths.count("/health") > asked + 3

    sidecar.until(serve_on)
    assert states == {"ok"}
    sidecar.until_health("unreachable")


@pytest.mark.parametrize(
    ("head", "piece", "pause", "error", "words"),
    [
        (b"HTTP/1.1 200 OK\r\nX: ", b"a", 0.02, EngineHangsError, "timed out"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"a", 0.02, EngineHangsError, "timed out"),
        (b"HTTP/1.1 200 OK\r\n\r\n", bytes(2**20), 0, EngineError, "larger than 8 MiB"),
        (
            b"HTTP/1.1 200 OK\r\nContent-Length: 9000000000\r\n\r\n",
            b"a",
            0.02,
            EngineError,
            "larger",
        ),
    ],
    ids=["dripping headers", "a dripping body", "an endless body", "a huge body"],
)
def test_a_reply_has_a_deadline_and_a_size_limit(head, piece, pause, error, words):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            connection = listener.accept()[0]
            with connection, pytest.raises(OSError):  # the client hangs up first
                connection.sendall(head)
                for _ in range(3000):
                    connection.sendall(piece)
                    time.sleep(pause)

        (server := threading.Thread(target=serve)).start()
        timeout = 0.3 if error is EngineHangsError else 30
        with pytest.raises(error, match=words):
            EngineClient(f"http://127.0.0.1:{listener.getsockname()[1]}", None, timeout).text(
                "/metrics"
            )
        server.join()


@pytest.mark.parametrize(
    ("backend", "line", "sleep", "wake"),
    [
        ("vllm", 'INFO:     192.0.2.1:1 - "POST {} HTTP/1.1" 200 OK', "/sleep?level=1", "/wake_up"),
        ("sglang", '[2026-03-02 09:00:00] INFO:     192.0.2.1:1 - "POST {} HTTP/1.1" 200 OK', "/pause_generation", "/continue_generation"),
    ],
)  # fmt: skip
def test_an_engine_that_is_put_to_sleep_is_asleep(programs, tmp_path, backend, line, sleep, wake):
    append(log := tmp_path / "engine.log", [*serving(backend), line.format(sleep)])
    sidecar = programs.sidecar("--log", log)
    sidecar.until_health("asleep")
    append(log, [line.format(wake)])
    sidecar.until_health("ok")


def test_without_a_log_the_api_gives_health_counts_latency_and_capacity(programs, servers):
    pages = {"/metrics": (CORPUS / "vllm/healthy.metrics.txt").read_text(), "/health": ""}

    async def answer(request):
        if request.path == "/v1/models":
            return web.json_response(
                {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 512}]}
            )
        return web.Response(
            text=pages.get(request.path),
            status=200 if request.path in pages else 404 if pages else 500,
        )

    url = servers.scripted(answer)
    sidecar = programs.sidecar("--engine-url", url)
    status = sidecar.until(lambda status: status["requests"]["finished"])
    assert (status["backend"], status["model"], status["capacity"]["context_tokens"]) == (
        "vllm",
        "m",
        512,
    )
    assert (status["requests"]["finished"], status["latency"]["e2e"]["count"]) == (19, 19)
    assert (status["sources"]["requests.finished"], "without its log" in status["warnings"][0]) == (
        "metrics",
        True,
    )
    sidecar.kill()

    # The engine restarts while the sidecar is down, and its counters begin again.
    pages["/metrics"] = (CORPUS / "vllm/log-requests.metrics.txt").read_text()
    sidecar = programs.sidecar("--engine-url", url)
    status = sidecar.until(
        lambda status: status["starts"] == 2 and status["health"]["state"] == "ok"
    )
    assert status["requests"]["finished"] == status["latency"]["e2e"]["count"] > 19
    pages.clear()
    sidecar.until_health("unreachable")


def test_without_a_log_only_new_requests_are_recent(programs, servers):
    engine = servers.simulated("vllm")
    ask(engine)
    sidecar = programs.sidecar("--engine-url", engine.url, "--window", 15)
    sidecar.until(lambda status: status["recent"] and status["latency"]["e2e"])
    ask(engine), ask(engine)
    status = sidecar.until(
        lambda status: (status["recent"]["latency"]["e2e"] or {}).get("count") == 2
    )
    assert (status["latency"]["e2e"]["count"], status["calibration"]) == (3, None)


def test_a_metrics_page_that_is_too_large_is_a_warning(programs, servers):
    async def answer(request):
        is_metrics = request.path == "/metrics"
        return web.Response(body=bytes(9 * 2**20)) if is_metrics else web.json_response(INFO)

    append(log := programs.folder / "engine.log", tgi_start())
    url = servers.scripted(answer)
    sidecar = programs.sidecar("--log", log, "--engine-url", url, "--calibrate", "never")
    (warning,) = sidecar.until(lambda status: status["warnings"])["warnings"]
    assert "/metrics cannot be read: its reply is larger than 8 MiB" in warning
