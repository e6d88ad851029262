"""The image, the pod, the Compose file and `run --all`, in real containers."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import yaml

from benchmarks.clients import Clients, ask
from tests.deploy import pod
from tests.deploy.containers import DEPLOY
from tests.deploy.images import BASE, IMAGE
from tests.deploy.podman import in_network_of
from tests.gpu.simulated_driver import UUIDS
from tests.support.programs import (
    ENGINEWATCH,
    PATIENCE,
    TOKEN,
    Sidecar,
    bearer,
    http,
    outside_program,
    wait_for,
)
from tests.support.watching import OUTCOMES, both_kinds

# The first test also waits for the image to be built.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROUTE = "http://127.0.0.1:8000/v1/completions"
SLEEPER = "import time\ndef wait_for_a_peer(): time.sleep(600)\nwait_for_a_peer()"


@pytest.fixture
def llama_server():
    found = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
    return os.path.realpath(found)


def outcomes_in(status):
    return +Counter({name: status["requests"][name] or 0 for name in OUTCOMES})


def serve(route, count):
    wait_for(lambda: http.get(route.replace("completions", "models")).ok)
    outcomes = Counter(ask(route, each, PATIENCE) for each in (both_kinds(4) * count)[:count])
    assert outcomes == {"finished": count}
    return outcomes


class Pod:
    """The running pod, and what its clients have counted."""

    def __init__(self, host):
        self.host = host
        self.outcomes = Counter()
        self._latest = None

    def status(self):
        self._latest = http.get("http://127.0.0.1:9477/status", headers=bearer(TOKEN)).json()
        return self._latest

    def until(self, condition):
        return wait_for(
            lambda: condition(status := self.status()) and status,
            explain=lambda: f"{self.host.log(pod.SIDECAR)}\n{self._latest}",
        )

    def until_health(self, *states):
        return self.until(lambda status: status["health"]["state"] in states)

    def until_counted(self):
        return self.until(lambda status: outcomes_in(status) == self.outcomes)

    def serve(self, count):
        self.outcomes += serve(ROUTE, count)

    def signal_engine(self, number):
        (engine,) = self.host.processes("llama-server")
        engine.send_signal(number)

    def exit_status(self, container):
        return int(self.host.podman("wait", container))


def test_the_shipped_pod(host, programs, llama_server, tiny_model, tmp_path):
    pod.play(host, tmp_path, llama_server, tiny_model)
    with in_network_of(wait_for(lambda: host.processes("llama-server"))[0].pid):
        server = programs.server(port=9470)
        chat = Pod(host)
        sees_the_engine_s_process_and_gpu(chat)
        reads_python_stacks_and_keeps_its_token_from_the_engine(chat)
        counts_requests(chat)
        loses_nothing_when_the_sidecar_is_killed(chat)
        sees_a_frozen_engine_and_its_waiting_clients(chat)
        sees_a_killed_engine_and_its_restart(chat)
        (target,) = server.get("/api/v1/targets").json()
        assert target["labels"]["label_node"] == "node-1"
        assert 'backend="llamacpp"' in http.get(f"http://{target['targets'][0]}/metrics").text
        stops_cleanly(chat, server)


def sees_the_engine_s_process_and_gpu(chat):
    chat.until_health("ok")
    status = chat.until(lambda status: any(gpu["used"] for gpu in status["gpus"] or ()))
    assert {gpu["uuid"]: gpu["used"] for gpu in status["gpus"]} == {UUIDS[0]: False, UUIDS[1]: True}
    assert chat.until(lambda status: status["process"])["process"]["memory"] > 2**20
    assert http.get("http://127.0.0.1:9477/healthz").ok
    assert http.get("http://127.0.0.1:9477/status").status_code == 401


def reads_python_stacks_and_keeps_its_token_from_the_engine(chat):
    host = chat.host
    script = f"python3 -c '{SLEEPER}' >/dev/null 2>&1 & echo $!"
    pid = host.podman("exec", pod.ENGINE, "sh", "-c", script).strip()

    def summary():
        stacks = host.podman("exec", pod.SIDECAR, "enginewatch", "stacks", "--pid", pid, "--json")
        return json.loads(stacks)["summary"]

    wait_for(lambda: "wait_for_a_peer" in summary(), explain=summary)
    script = "cat /proc/[0-9]*/environ 2>/dev/null; true"
    environments = host.podman("exec", pod.ENGINE, "sh", "-c", script)
    assert "VLLM_NO_USAGE_STATS" in environments
    assert TOKEN not in environments


def counts_requests(chat):
    chat.serve(6)
    chat.until_counted()
    chat.until_health("ok")
    # What a sidecar cannot see, such as the connections, is a warning.
    chat.until(lambda status: status["warnings"] == [])


def loses_nothing_when_the_sidecar_is_killed(chat):
    chat.host.podman("kill", pod.SIDECAR)
    chat.exit_status(pod.SIDECAR)
    chat.serve(3)
    chat.host.podman("start", pod.SIDECAR)
    chat.until_health("ok")
    chat.until(lambda status: status["process"] and status["recent"])
    chat.serve(2)
    assert chat.until_counted()["starts"] == 1


def sees_a_frozen_engine_and_its_waiting_clients(chat):
    chat.signal_engine(signal.SIGSTOP)
    clients = Clients(ROUTE, both_kinds(4), rate=10, patience=10 * PATIENCE, most=2)
    chat.until(lambda status: "2 clients waiting" in status["health"]["reason"])
    status = chat.until(lambda status: status["hang"] and "is stopped" in status["hang"]["summary"])
    assert status["health"]["state"] == "stalled"
    assert status["hang"]["suspects"] == [status["process"]["pid"]]
    chat.signal_engine(signal.SIGCONT)
    chat.outcomes += clients.wait()
    chat.until_health("ok", "degraded")
    chat.until_counted()


def sees_a_killed_engine_and_its_restart(chat):
    chat.signal_engine(signal.SIGKILL)
    assert chat.exit_status(pod.ENGINE) == 128 + signal.SIGKILL
    assert "ended without logging a shutdown" in chat.until_health("failed")["health"]["reason"]
    chat.host.podman("start", pod.ENGINE)
    chat.until(lambda status: status["starts"] == 2)
    chat.until_health("ok", "degraded")
    chat.serve(2)
    chat.until_counted()


def stops_cleanly(chat, server):
    """Kubernetes stops a native sidecar after the engine."""
    chat.host.podman("stop", f"--time={PATIENCE:.0f}", pod.ENGINE)
    assert chat.exit_status(pod.ENGINE) == 0
    chat.until_health("stopped")
    status = server.until("chat", lambda status: status["phase"] == "stopped")
    assert outcomes_in(status) == chat.outcomes
    chat.host.podman("pod", "stop", f"--time={PATIENCE:.0f}", "chat")
    assert chat.exit_status(pod.SIDECAR) == 0
    assert "Traceback" not in chat.host.log(pod.SIDECAR)


def test_compose_with_a_real_ollama(host, tmp_path):
    compose = outside_program("docker-compose", "DOCKER_COMPOSE", "install it from conda-forge")
    ollama = Path(outside_program("ollama", "OLLAMA", "install conda-forge's ollama")).resolve()
    prefix = ollama.parents[1]
    # The services share the host's loopback, and the base image stands in for Ollama's.
    on_loopback = {"network_mode": "host", "extra_hosts": ["engine:127.0.0.1", "server:127.0.0.1"]}
    services = {
        "engine": {
            "image": BASE,
            "volumes": [f"{prefix}:{prefix}:ro"],
            "environment": {"PATH": f"{ollama.parent}:/bin", "HOME": "/root"},
        },
        "sidecar": {"image": IMAGE},
        "server": {"image": IMAGE},
    }
    changes = {"services": {name: each | on_loopback for name, each in services.items()}}
    (override := tmp_path / "override.yaml").write_text(yaml.safe_dump(changes))
    environment = {"DOCKER_HOST": host.serve_api(), "ENGINEWATCH_TOKEN": TOKEN}

    def run(*arguments):
        files = ("-f", DEPLOY / "compose.yaml", "-f", override)
        return host.run(compose, *files, *arguments, env=environment).stdout

    run("up", "--detach", "--no-build", "--pull=never")
    with in_network_of(host.init.pid):
        wait_for(lambda: http.get("http://127.0.0.1:9470/healthz").ok, explain=lambda: run("logs"))
        admin = run("exec", "server", "cat", "/var/lib/enginewatch/server.db.admin-token").strip()

        def statuses():
            reply = http.get("http://127.0.0.1:9470/api/v1/workers", headers=bearer(admin))
            return [worker["status"] for worker in reply.json()["workers"]]

        wait_for(
            lambda: [each["health"]["state"] for each in statuses()] == ["ok"], explain=statuses
        )
        assert statuses()[0]["backend"] == "ollama"
    run("stop", f"--timeout={PATIENCE:.0f}")
    assert [host.state(f"deploy-{name}-1")["ExitCode"] for name in services] == [0, 0, 0]
    assert "Listening on" in host.log("deploy-engine-1")


def test_run_all_follows_containers_through_the_journal_and_a_file(host, llama_server, tiny_model):
    host.start_journal()
    prefix = Path(llama_server).parents[1]
    ports = {"journald": 8001, "k8s-file": 8002}
    for driver, port in ports.items():
        container = (f"--name={driver}", f"--log-driver={driver}", "--network=host")
        volumes = (f"--volume={path}:{path}:ro" for path in (prefix, tiny_model))
        options = f"--host 127.0.0.1 --port {port} --offline -t 1 -c 4096 -np 1".split()
        engine = (llama_server, "-m", tiny_model, *options)
        host.podman("run", "--detach", "--pull=never", *container, *volumes, BASE, *engine)

    with in_network_of(host.init.pid):

        def serve_each(count):
            for port in ports.values():
                serve(f"http://127.0.0.1:{port}/v1/completions", count)

        def until_each(state, starts, finished):
            def summary(status):
                return status["health"]["state"], status["starts"], outcomes_in(status)

            def workers():
                return {each["id"]: summary(each) for each in sidecar.status()["workers"]}

            names = (f"node-llamacpp-{driver}-{port}" for driver, port in ports.items())
            expected = dict.fromkeys(names, (state, starts, {"finished": finished}))
            wait_for(lambda: workers() == expected, explain=lambda: f"{workers()} {sidecar.stderr}")

        serve_each(2)
        options = ("--all", "--id=node", "--listen=127.0.0.1:0", "--interval=0.3")
        sidecar = host.start(ENGINEWATCH, "run", *options, kind=Sidecar)
        until_each("ok", starts=1, finished=2)
        serve_each(3)
        until_each("ok", starts=1, finished=5)
        sidecar.until(lambda status: all(worker["process"] for worker in status["workers"]))
        host.podman("kill", *ports)
        until_each("failed", starts=1, finished=5)
        host.podman("wait", *ports)
        host.podman("start", *ports)
        serve_each(1)
        until_each("ok", starts=2, finished=6)
