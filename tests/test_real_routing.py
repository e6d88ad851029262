"""The shipped HAProxy example in front of two real llama-servers, one of them a third as fast."""

import contextlib
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
import requests
import yaml

from benchmarks.random_model import write_random_model
from tests.support.programs import free_port, http, outside_program, wait_for
from tests.support.watching import body
from tests.test_real_findings import give_priority

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
DEPLOY = Path(__file__).parent.parent / "deploy"
LAYERS = {"fast": 4, "slow": 13}


class Worker:
    def __init__(self, programs, server, name):
        program = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
        model, log = programs.folder / f"{name}.gguf", programs.folder / f"{name}.log"
        write_random_model(model, width=512, layers=LAYERS[name])
        self.name, self.port, self.agent_port = name, free_port(), free_port()
        flags = ["--host", "127.0.0.1", "--offline", "-t", 1, "-c", 2048, "-np", 1, "-a", "tiny"]
        with log.open("ab") as output:
            command = (program, "-m", model, "--port", self.port, *flags)
            self.engine = programs.start(*command, stdout=output, stderr=output)
        url = f"http://127.0.0.1:{self.port}"
        wait_for(lambda: http.get(f"{url}/health").ok)
        self.is_shielded = give_priority(self.engine.process.pid)
        self.sidecar = programs.sidecar(
            *("--log", log, "--engine-url", url, "--id", name, "--control-url", server.url),
            *(
                "--state-dir",
                programs.folder / name,
                "--agent-check",
                f"127.0.0.1:{self.agent_port}",
            ),
            *("--budget", 15, "--input-tokens", 16, "--output-tokens", 16, "--stall-after", 4),
        )
        server.until(name, lambda status: status["estimate"] or status["calibration"], 120)


class Balancer:
    def __init__(self, programs, workers):
        program = outside_program("haproxy", "HAPROXY", "apt-get install haproxy")
        self._url = f"http://127.0.0.1:{(port := free_port())}/v1/completions"
        text = (DEPLOY / "haproxy.cfg").read_text().replace(":8080", f":{port}")
        text = re.sub(r"    server .*\n", "", text) + "    http-response set-header X-Worker %s\n"
        for worker in workers:
            address = f"127.0.0.1:{worker.port} agent-port {worker.agent_port}"
            text += f"    server {worker.name} {address}\n"
        (config := programs.folder / "haproxy.cfg").write_text(text)
        self.haproxy = programs.start(program, "-db", "-f", config)
        wait_for(lambda: self.send(1))

    def send(self, count, patience=60):
        """Sends so many requests in turn, and counts them by the worker that served them."""
        replies = [http.post(self._url, json=body(16), timeout=patience) for _ in range(count)]
        assert [reply.status_code for reply in replies] == [200] * count
        return Counter(reply.headers["X-Worker"] for reply in replies)


def test_traffic_follows_speed_and_health_and_outlasts_the_sidecars_and_the_server(programs):
    server = programs.server()
    fast, slow = (Worker(programs, server, name) for name in LAYERS)
    balancer = Balancer(programs, (fast, slow))
    shares = []

    def is_in_proportion():
        served = balancer.send(24)
        shares.append(served["slow"] / max(1, served["fast"]))
        if not slow.is_shielded:  # other tests then blur the engines' speeds
            return 0 < shares[-1] < 1
        return shares[-1] == pytest.approx(1 / 3, rel=0.3)

    wait_for(is_in_proportion, 120, explain=lambda: shares)

    (_, scaled) = yaml.safe_load_all((DEPLOY / "keda.yaml").read_text())
    trigger = scaled["spec"]["triggers"][0]["metadata"]
    path = trigger["url"].partition(":9470")[2].replace("=chat", "=tiny")
    assert server.get(path).json()[trigger["valueLocation"]] >= 1

    slow.engine.process.send_signal(signal.SIGSTOP)

    def is_taken_out():
        with contextlib.suppress(requests.Timeout):
            balancer.send(1, patience=2)
        return "engines/slow is DOWN" in balancer.haproxy.stderr

    wait_for(is_taken_out)
    slow.sidecar.until(lambda status: status["health"]["state"] in ("stalled", "unreachable"))
    assert balancer.send(12) == {"fast": 12}

    # The server's last word on this worker was a weight of 0.
    server.kill()
    slow.engine.process.send_signal(signal.SIGCONT)
    wait_for(lambda: balancer.send(8)["slow"])
    for worker in (fast, slow):
        worker.sidecar.kill()
    wait_for(lambda: balancer.send(24).keys() == {"fast", "slow"})
