"""Each manifest's exact commands and environment."""

import json
import re
import shutil
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy.containers import (
    DEPLOY,
    ENTRYPOINT,
    Network,
    simulated_vllm,
    stop_as_a_runtime_does,
)
from tests.support.programs import ADMIN_TOKEN, PATIENCE, TOKEN, outside_program, wait_for

pytestmark = pytest.mark.slow


def workers(network, token):
    return json.loads(network.get("http://127.0.0.1:9470/api/v1/workers", token) or "{}").get(
        "workers"
    )


def compose_services():
    text = re.sub(r"\$\{ENGINEWATCH_TOKEN:[^}]*\}", TOKEN, (DEPLOY / "compose.yaml").read_text())
    assert "$" not in re.sub(r"\$\$|#.*", "", text)  # Compose would substitute it
    return yaml.safe_load(text.replace("$$", "$"))["services"]


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("kubernetes/*")), ids=lambda path: path.name)
def test_a_manifest_fits_kubernetes_schemas(path):
    version = kubernetes_validate.latest_version()
    for document in yaml.safe_load_all(path.read_text()):
        kubernetes_validate.validate(document, version, strict=True)
        document["spec"]["misspelt"] = True
        with pytest.raises(kubernetes_validate.ValidationError, match="misspelt"):
            kubernetes_validate.validate(document, version, strict=True)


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


def test_compose_with_a_real_ollama(programs):
    ollama = outside_program("ollama", "OLLAMA", "install conda-forge's ollama")
    services = compose_services()
    network, running = Network(programs, *services), {}
    for name, service in services.items():
        volumes = (each.replace("/root/", "/var/lib/").split(":") for each in service["volumes"])
        mounts = [(volume, path, mode == ["ro"]) for volume, path, *mode in volumes]
        # Ollama's image sets these, but for the place of its home.
        image = {"HOME": "/var/lib", "OLLAMA_HOST": "0.0.0.0:11434"} if name == "engine" else {}
        command = [*service.get("entrypoint", ENTRYPOINT), *service["command"]]
        running[name] = network.start(
            command, image | service["environment"], mounts, Path(ollama).parent
        )
    token_file = Path(running["server"].says(r"sign in with the token in (\S+)\)")[1])
    (admin,) = (path.read_text().strip() for path in programs.folder.rglob(token_file.name))
    wait_for(
        lambda: (
            [each["status"]["health"]["state"] for each in workers(network, admin) or ()] == ["ok"]
        )
    )
    assert workers(network, admin)[0]["status"]["backend"] == "ollama"
    assert "Listening on" in running["engine"].stdout
    assert [stop_as_a_runtime_does(running[name]) for name in ("engine", "sidecar", "server")] == [
        0
    ] * 3


def test_the_pod_and_the_server_on_postgresql(programs, postgres, tmp_path):
    pod = yaml.safe_load((DEPLOY / "kubernetes/engine-pod.yaml").read_text())
    deployment, service = yaml.safe_load_all((DEPLOY / "kubernetes/server.yaml").read_text())
    known = {
        "metadata.name": pod["metadata"]["name"],
        "spec.nodeName": "node-1",
        "status.podIP": "127.0.0.1",
        "token": TOKEN,
        "admin-token": ADMIN_TOKEN,
        "db": postgres.new_database(over_tcp=False),
    }
    network, tools = Network(programs, service["metadata"]["name"]), simulated_vllm(tmp_path)

    def value_of(variable):
        (source,) = variable.get("valueFrom", {"": None}).values()
        return known[source.get("fieldPath") or source["key"]] if source else variable["value"]

    def start(container):
        environment = {each["name"]: value_of(each) for each in container["env"]}
        words = [*container.get("command", ENTRYPOINT), *container["args"]]
        command = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in words
        ]
        mounts = [
            (each["name"], each["mountPath"], each.get("readOnly"))
            for each in container.get("volumeMounts", ())
        ]
        running = network.start(command, environment, mounts, tools)
        for probe in (
            value["httpGet"] for key, value in container.items() if key.endswith("Probe")
        ):
            wait_for(
                lambda probe=probe: network.get("http://127.0.0.1:{port}{path}".format(**probe)),
                explain=lambda: running.stderr,
            )
        return running

    (sidecar,), (engine,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    server, running_sidecar, _ = map(
        start, (*deployment["spec"]["template"]["spec"]["containers"], sidecar, engine)
    )
    wait_for(
        lambda: [each["status"]["phase"] for each in workers(network, ADMIN_TOKEN)] == ["ready"]
    )
    (target,) = json.loads(network.get("http://127.0.0.1:9470/api/v1/targets", ADMIN_TOKEN))
    assert (target["labels"]["worker"], target["labels"]["label_node"]) == ("chat", "node-1")
    assert 'backend="vllm"' in network.get(f"http://{target['targets'][0]}/metrics")
    assert network.get("http://127.0.0.1:9477/status") is None
    assert (sidecar["restartPolicy"], "readinessProbe" in sidecar) == ("Always", False)
    assert [stop_as_a_runtime_does(each) for each in (running_sidecar, server)] == [0, 0]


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
