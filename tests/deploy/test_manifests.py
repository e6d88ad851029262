"""The manifests' script and commands, in namespaces that need neither root nor an image."""

import re
import shutil

import pytest
import yaml

from tests.deploy.containers import (
    DEPLOY,
    ENTRYPOINT,
    Network,
    stop_as_a_runtime_does,
)
from tests.support.programs import ADMIN_TOKEN, PATIENCE, TOKEN, wait_for

pytestmark = pytest.mark.slow


def compose_services():
    text = re.sub(r"\$\{ENGINEWATCH_TOKEN:[^}]*\}", TOKEN, (DEPLOY / "compose.yaml").read_text())
    assert "$" not in re.sub(r"\$\$|#.*", "", text)  # Compose would substitute it
    return yaml.safe_load(text.replace("$$", "$"))["services"]


def output_wrapper():
    pod = yaml.safe_load((DEPLOY / "kubernetes/engine-pod.yaml").read_text())
    wrapper = pod["spec"]["containers"][0]["command"]
    assert wrapper == compose_services()["engine"]["entrypoint"]
    return wrapper


def test_the_wrapper_keeps_the_engine_s_last_lines_and_its_status(programs, tmp_path):
    # This tee starts only when the engine has ended, so all of the output is still on its way.
    (tools := tmp_path / "tools").mkdir()
    (tools / "tee").write_text(
        "#!/bin/sh\nuntil [ -e /var/log/engine/ended ]; do sleep 0.01; done\n"
        f'sleep 0.1; exec {shutil.which("tee")} "$@"\n'
    )
    (tools / "tee").chmod(0o755)
    engine = "echo first; echo the cause >&2; touch /var/log/engine/ended; exit 3"
    wrapper = [word.replace("timeout 5", f"timeout {PATIENCE}") for word in output_wrapper()]
    mounts = [("logs", "/var/log/engine", False)]
    container = Network(programs).start([*wrapper, "sh", "-c", engine], {}, mounts, tools)
    assert container.process.wait() == 3
    assert (tmp_path / "logs/engine.log").read_text() == container.stdout == "first\nthe cause\n"


def test_the_wrapper_passes_on_a_stop_and_survives_a_log_that_cannot_be_written(programs):
    engine = "trap 'echo drained; exit 7' TERM; seq 100000; while :; do sleep 0.05; done"
    command = [*output_wrapper(), "sh", "-c", engine]
    container = Network(programs).start(command, {}, [("logs", "/var/log/engine", True)])
    wait_for(lambda: container.stdout.endswith("100000\n"))
    assert stop_as_a_runtime_does(container) == 7
    assert container.stdout.endswith("drained\n")


def test_the_server_s_deployment_on_postgresql(programs, postgres):
    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes/server.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    secret = {
        "token": TOKEN,
        "admin-token": ADMIN_TOKEN,
        "read-token": "read-token-for-tests",
        "db": postgres.new_database(over_tcp=False),
    }
    environment = {
        variable["name"]: secret[variable["valueFrom"]["secretKeyRef"]["key"]]
        for variable in container["env"]
    }
    network = Network(programs)
    server = network.start([*ENTRYPOINT, *container["args"]], environment, [])
    for probe in ("readinessProbe", "livenessProbe"):
        url = "http://127.0.0.1:{port}{path}".format(**container[probe]["httpGet"])
        wait_for(lambda url=url: network.get(url), explain=lambda: server.stderr)
    assert network.get("http://127.0.0.1:9470/metrics", secret["read-token"])
    assert network.get("http://127.0.0.1:9470/metrics") is None
    assert stop_as_a_runtime_does(server) == 0


def test_as_process_1_it_passes_on_a_stop_and_reaps_orphans(programs):
    script = "trap 'exit 7' TERM; (tail -f /dev/null &); while :; do sleep 0.05; done"
    command = [*ENTRYPOINT, "run", "--engine-url=none", "--", "sh", "-c", script]
    container = Network(programs).start(command, {}, [("state", "/var/lib/enginewatch", False)])
    container.says("serves")
    (first,) = [each for each in container.descendants() if each.ppid() == container.process.pid]
    (orphan,) = wait_for(lambda: [each for each in first.children() if each.name() == "tail"])
    orphan.kill()
    wait_for(lambda: not orphan.is_running())  # a zombie would still count as running
    assert stop_as_a_runtime_does(container) == 7


def test_without_a_volume_it_names_the_cause(programs):
    container = Network(programs).start([*ENTRYPOINT, "run", "--log=/var/log/engine.log"], {}, [])
    assert container.process.wait() == 2
    assert "Read-only file system. Choose another --state-dir" in container.stderr
