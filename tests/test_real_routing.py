"""The shipped HAProxy example in front of two real llama-servers, one of them a third as fast.

`make test-slow` runs this after the other tests, since they would blur the engines' speeds.
"""

import contextlib
import re
import signal
import warnings
from collections import Counter
from pathlib import Path

import pytest
import requests
import yaml

from benchmarks.random_model import write_random_model
from tests.support.programs import free_port, http, outside_program, wait_for
from tests.support.watching import body

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
DEPLOY = Path(__file__).parent.parent / "deploy"
LAYERS = {"fast": 4, "slow": 13}
ATTEMPTS = 3


class Worker:
    def __init__(self, programs, server, name):
        self._programs, self._server = programs, server
        self._program = outside_program(
            "llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp"
        )
        self._model = programs.folder / f"{name}.gguf"
        write_random_model(self._model, width=512, layers=LAYERS[name])
        self.name, self.port, self.agent_port = name, free_port(), free_port()
        self.engine = self.sidecar = None

    def start(self, attempt):
        """Start the engine and its sidecar afresh, and wait for their calibration."""
        for program in filter(None, (self.sidecar, self.engine)):
            program.end()
        folder = self._programs.folder / f"{self.name}-{attempt}"
        log = folder.with_suffix(".log")
        flags = ["--host", "127.0.0.1", "--offline", "-t", 1, "-c", 2048, "-np", 1, "-a", "tiny"]
        with log.open("ab") as output:
            command = (self._program, "-m", self._model, "--port", self.port, *flags)
            self.engine = self._programs.start(*command, stdout=output, stderr=output)
        url = f"http://127.0.0.1:{self.port}"
        wait_for(lambda: http.get(f"{url}/health").ok)
        self.sidecar = self._programs.sidecar(
            *("--log", log, "--engine-url", url, "--id", self.name, "--state-dir", folder),
            *("--control-url", self._server.url, "--interval", 0.5, "--stall-after", 3),
            *("--agent-check", f"127.0.0.1:{self.agent_port}"),
            *("--budget", 8 * attempt, "--input-tokens", 16, "--output-tokens", 8),
        )
        self.sidecar.says("sustains|not calibrated|abandoned")
        status = self.sidecar.until(lambda status: status["health"]["state"] != "calibrating")
        sustained = (status["calibration"] or {}).get("sustained")
        is_exact = sustained and not (sustained["lower_bound"] or sustained["noisy"])
        return sustained["output_tokens_per_second"] if is_exact else None


def start_with_known_speeds(fast, slow):
    """Other work on the machine can spoil a calibration, which is then made again."""
    for attempt in range(1, ATTEMPTS + 1):
        high, low = fast.start(attempt), slow.start(attempt)
        if high and low and low / high == pytest.approx(1 / 3, rel=0.2):
            return True
    warnings.warn(f"The machine is too busy: {high} and {low} tokens/s.", stacklevel=1)
    return False


class Balancer:
    def __init__(self, programs, workers):
        program = outside_program("haproxy", "HAPROXY", "apt-get install haproxy")
        self._url = f"http://127.0.0.1:{(port := free_port())}/v1/completions"
        text = (DEPLOY / "haproxy.cfg").read_text().replace(":8080", f":{port}")
        text = text.replace("agent-inter 2s", "agent-inter 200ms")
        text = re.sub(r"    server .*\n", "", text) + "    http-response set-header X-Worker %s\n"
        for worker in workers:
            address = f"127.0.0.1:{worker.port} agent-port {worker.agent_port}"
            text += f"    server {worker.name} {address}\n"
        (config := programs.folder / "haproxy.cfg").write_text(text)
        self.haproxy = programs.start(program, "-db", "-f", config)
        wait_for(lambda: self.send(1))

    def send(self, count, patience=60):
        """Sends so many requests in turn, and counts them by the worker that served them."""
        replies = [http.post(self._url, json=body(8), timeout=patience) for _ in range(count)]
        assert [reply.status_code for reply in replies] == [200] * count
        return Counter(reply.headers["X-Worker"] for reply in replies)


def test_traffic_follows_speed_and_health_and_outlasts_the_sidecars_and_the_server(programs):
    server = programs.server()
    fast, slow = (Worker(programs, server, name) for name in LAYERS)
    are_speeds_known = start_with_known_speeds(fast, slow)
    balancer = Balancer(programs, (fast, slow))
    shares = []

    def is_in_proportion():
        (model,) = server.get("/api/v1/models?model=tiny").json()["models"]
        weights = model["weights"]
        # On a busy machine, the engines' speeds are whatever was measured.
        wanted = 1 / 3 if are_speeds_known else weights["slow"] / (weights["fast"] or 1)
        served = balancer.send(16)
        shares.append(served["slow"] / max(1, served["fast"]))
        return served["slow"] and shares[-1] == pytest.approx(wanted, rel=0.3)

    wait_for(is_in_proportion, 120, explain=lambda: shares)

    (_, scaled) = yaml.safe_load_all((DEPLOY / "keda.yaml").read_text())
    trigger = scaled["spec"]["triggers"][0]["metadata"]
    path = trigger["url"].partition(":9470")[2].replace("=chat", "=tiny")
    assert server.get(path).json()[trigger["valueLocation"]] >= 1

    slow.engine.process.send_signal(signal.SIGSTOP)

    def is_taken_out():
        with contextlib.suppress(requests.Timeout):
            balancer.send(1, patience=1)
        return "engines/slow is DOWN" in balancer.haproxy.stderr

    wait_for(is_taken_out)
    slow.sidecar.until(lambda status: status["health"]["state"] in ("stalled", "unreachable"))
    assert balancer.send(8) == {"fast": 8}

    # The server's last word on this worker was a weight of 0.
    server.kill()
    slow.engine.process.send_signal(signal.SIGCONT)
    wait_for(lambda: balancer.send(8)["slow"])
    for worker in (fast, slow):
        worker.sidecar.kill()
    wait_for(lambda: balancer.send(16).keys() == {"fast", "slow"})
