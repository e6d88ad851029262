"""Who is sent the engine's key. The engines here are stand-ins in processes of their own."""

import os
import socket
import sys

import pytest

from agent.engines.api_key import ApiKey, auth_headers
from agent.host.machine import server_on
from tests.support.logs import append, tgi_start
from tests.support.programs import free_port, wait_for

KEY = "made-up-key"
WITH_KEY = {"ENGINEWATCH_ENGINE_API_KEY": KEY, "ENGINEWATCH_ENGINE_URL": ""}
# It notes each request's path and key. It wants a key for the paths that GUARDED begins.
STAND_IN = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.headers.get("Authorization")
        print(self.path, key, file=seen, flush=True)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_refused = not key and self.path.startswith(tuple(os.environ["GUARDED"].split()))
        self.send_response(401 if is_refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"model_id": "acme/chat", "max_total_tokens": 2048}).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass

seen = open(os.environ["SEEN"], "a")
server = HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler)
if user := os.environ.get("BECOME"):
    os.setuid(int(user))
print("/started", file=seen, flush=True)
server.serve_forever()
"""


class StandIn:
    def __init__(self, programs, *, writes_log, guarded="/info /metrics", env=None, flags=()):
        self.port, self.log = free_port(), programs.folder / "engine.log"
        self._seen = programs.folder / f"seen-{self.port}"
        self._seen.touch()
        append(self.log, tgi_start(self.port))
        (script := programs.folder / "text-generation-launcher").write_text(STAND_IN)
        env = {"GUARDED": guarded, "SEEN": str(self._seen), **(env or {})}
        self.command = [sys.executable, "-S", script, *flags, "--port", self.port]
        with open(self.log if writes_log else os.devnull, "a") as log:  # noqa: PTH123
            # Output that cannot be traced leaves open whether it is the log's engine.
            output = log if writes_log else -1
            self.running = programs.start(*self.command, env=env, stdout=output, stderr=output)
        wait_for(lambda: self.requests)

    @property
    def requests(self):
        return self._seen.read_text()

    def watch(self, programs, *options):
        options = options or ("--log", self.log)
        return programs.sidecar(*options, "--calibrate", "never", env=WITH_KEY)

    def assert_key_is_withheld(self, sidecar):
        sidecar.says("asks for an API key. It was not sent")
        assert KEY not in self.requests


@pytest.mark.parametrize("guarded", ["/info", "/metrics", "/tokenize"])
def test_the_writer_of_the_log_gets_the_key_once_it_has_asked(programs, guarded):
    engine = StandIn(programs, writes_log=True, guarded=guarded)
    sidecar = engine.watch(programs)
    wait_for(lambda: f"/metrics Bearer {KEY}" in engine.requests)
    assert KEY not in engine.requests.partition(f"{guarded} None")[0]
    assert sidecar.until_health("ok")["warnings"] == []


def test_an_engine_that_does_not_ask_gets_no_key(programs):
    engine = StandIn(programs, writes_log=True, guarded="/nothing")
    engine.watch(programs).until(lambda _: engine.requests.count("/metrics") > 2)
    assert KEY not in engine.requests


def test_another_program_on_the_log_s_port_gets_no_key(programs):
    engine = StandIn(programs, writes_log=False)
    engine.assert_key_is_withheld(engine.watch(programs))


def test_an_address_or_a_process_that_the_user_gave_gets_the_key(programs):
    for number, option in enumerate(("--engine-url", "--pid")):
        engine = StandIn(programs, writes_log=False)
        value = (f"http://127.0.0.1:{engine.port}", engine.running.process.pid)[number]
        sidecar = engine.watch(programs, option, value)
        wait_for(lambda engine=engine: f"/info Bearer {KEY}" in engine.requests)
        sidecar.stop()


def test_an_engine_that_we_start_gets_the_key(programs):
    (script := programs.folder / "text-generation-launcher").write_text(
        f"print(*{tgi_start(port := free_port())!r}, sep='\\n', flush=True)\n{STAND_IN}"
    )
    (seen := programs.folder / "seen").touch()
    env = {**WITH_KEY, "GUARDED": "/info", "SEEN": str(seen)}
    programs.sidecar("--calibrate", "never", "--", sys.executable, script, port, env=env)
    wait_for(lambda: f"/info Bearer {KEY}" in seen.read_text())


def test_of_all_engines_only_ours_and_those_that_know_the_key_get_it(programs):
    if os.geteuid():
        pytest.skip("only root can become another user")
    nobody = {"BECOME": "65534"}
    imitator = StandIn(programs, writes_log=False, env=nobody)
    knows_it = StandIn(programs, writes_log=False, env=nobody, flags=[f"--api-key={KEY}"])
    ours = StandIn(programs, writes_log=False)
    root = {"ENGINEWATCH_DISCOVER_ROOT": str(os.getpid())}
    sidecar = programs.sidecar("--all", env={**WITH_KEY, **root})
    wait_for(lambda: KEY in knows_it.requests and KEY in ours.requests)
    imitator.assert_key_is_withheld(sidecar)


def test_another_user_cannot_pass_for_the_writer_of_a_log_that_is_open_to_all(programs):
    if os.geteuid():
        pytest.skip("only root can become another user")
    engine = StandIn(programs, writes_log=True, env={"BECOME": "65534"})
    engine.log.chmod(0o666)
    engine.assert_key_is_withheld(engine.watch(programs))


def test_the_key_is_not_sent_to_whoever_takes_the_port_next():
    with socket.create_server(("127.0.0.1", 0)) as engine:
        port = engine.getsockname()[1]
        key = ApiKey(KEY, server_on(port).socket)
        assert auth_headers(key) == {"Authorization": f"Bearer {KEY}"}
    with socket.create_server(("127.0.0.1", port)):
        assert auth_headers(key) == {}
