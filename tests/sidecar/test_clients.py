"""What clients get, beside a simulated OpenAI-compatible server that the sidecar does not know."""

import contextlib
import json
import sys
import time
from pathlib import Path

import pytest
import requests

from benchmarks.clients import ask
from tests.support.programs import free_port
from tests.support.watching import Watched, body, both_kinds

pytestmark = pytest.mark.slow

STAND_IN = Path(__file__).parent.parent / "support/stand_in.py"


class StandIn(Watched):
    def __init__(self, programs, *style):
        self.mode = programs.folder / "mode"
        self.mode.write_text("serve")
        super().__init__(programs, lambda port: [sys.executable, STAND_IN, port, self.mode, *style])

    @property
    def posts(self):
        return self.log.read_text().count('"POST ')


def test_a_server_that_fails_every_request_is_degraded_and_recovers(programs):
    server = StandIn(programs).watch("--window", 15)
    status = server.sidecar.until_health("ok")
    assert (status["backend"], status["health"]["reason"]) == ("openai", "serving")
    server.mode.write_text("fail")
    clients = server.clients(both_kinds(3), rate=4, patience=30, most=400)
    status = server.sidecar.until_health("degraded")
    assert status["health"]["reason"].startswith("the engine failed ")
    server.sidecar.until(lambda status: status["fails_most_requests"])
    server.mode.write_text("serve")
    server.sidecar.until(lambda status: not status["fails_most_requests"])
    server.agrees_with(clients.stop())


def test_a_hang_is_a_stall_that_outlasts_its_clients_and_a_restart_of_the_sidecar(programs):
    server = StandIn(programs).watch("--stall-after", 4)
    server.mode.write_text("hang")
    outcomes = server.clients(both_kinds(3), rate=2, patience=2, most=12).wait()
    assert outcomes == {"abandoned": 12}
    server.agrees_with(outcomes)
    before = server.sidecar.until_health("stalled")
    assert "a one-token request got no answer" in before["health"]["reason"]
    assert server.sidecar.get("/readyz").status_code == 503

    server.sidecar.stop()
    sidecar = server.start_sidecar("--stall-after", 4)
    assert server.states_until(lambda: sidecar.status()["recent"]) <= {"unknown", "stalled"}
    assert sidecar.until_health("stalled")["health_since"] == before["health_since"]
    assert " ok: " not in sidecar.stderr

    server.mode.write_text("serve")
    sidecar.until_health("ok")
    server.agrees_with(outcomes)


def test_idle_connections_long_replies_and_stop_buttons_raise_no_alarm(programs):
    server = StandIn(programs).watch("--stall-after", 4)
    with contextlib.ExitStack() as stack:
        for number in range(30):
            session = stack.enter_context(requests.Session())
            session.trust_env = False
            session.post(server.route, json=body(2, stream=number % 2 == 0))
            session.get(f"{server.url}/health", headers={"X-Padding": "x" * 9 * number})
        stops = [ask(server.route, body(200, stream=True), 30, presses_stop=True) for _ in range(5)]
        until = time.monotonic() + 6
        assert server.states_until(lambda: time.monotonic() > until) == {"ok"}
    assert server.posts == 35  # none of them is the sidecar's

    long_reply = server.clients([body(400)], rate=1, patience=60, most=1)
    assert server.states_until(lambda: long_reply.outcomes) == {"ok"}
    status = server.agrees_with({"finished": 31, "cancelled": stops.count("cancelled")})
    assert (status["requests"]["calibration"] > 0, status["recent"]["error_ratio"]) == (True, 0)


def test_without_a_canary_a_hang_is_a_stall_all_the_same(programs):
    server = StandIn(programs).watch("--stall-after", 2, "--canary", 0)
    server.mode.write_text("hang")
    clients = server.clients([body(3)], rate=2, patience=60, most=2)
    assert "2 clients waiting" in server.sidecar.until_health("stalled")["health"]["reason"]
    server.mode.write_text("serve")
    server.agrees_with(clients.wait())
    server.sidecar.until_health("ok")
    assert server.posts == 2


def test_transfers_that_fail_inside_a_200_are_failures(programs):
    server = StandIn(programs, "sglang").watch("--backend", "sglang")
    server.mode.write_text("fail transfers")
    clients = server.clients([body(3, stream=True)], rate=4, patience=30, most=400)
    server.sidecar.until_health("degraded")
    status = server.agrees_with({"failed": clients.stop().total()})
    assert status["recent"]["error_ratio"] == pytest.approx(1, abs=0.1)


def test_what_cannot_be_seen_is_said_in_the_status_and_by_doctor(programs):
    server = StandIn(programs, "silent")
    server.log.write_text("listening\n")
    status = server.start_sidecar("--slo-ttft", 1).until_health("ok")
    assert status["health"]["reason"] == "no fault is seen, but failed requests cannot be seen"
    assert [each.split(",")[0] for each in status["warnings"]] == [
        "The log has no access lines",
        "--slo-ttft is not checked",
    ]
    sources = ("--log", server.log, "--engine-url", server.url, "--slo-ttft", 1)
    listen = ("--listen", f"127.0.0.1:{free_port()}")
    checks = json.loads(programs.run("doctor", *sources, *listen, "--json").stdout)["checks"]
    coverage = {"name": "coverage", "result": "warning", "detail": " ".join(status["warnings"])}
    assert coverage in checks
