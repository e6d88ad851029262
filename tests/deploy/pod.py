"""Plays deploy/kubernetes/engine-pod.yaml with Podman, with llama-server in place of vLLM."""

import base64
import re
from pathlib import Path

import yaml

from tests.deploy.containers import DEPLOY
from tests.deploy.images import BASE
from tests.gpu.simulated_driver import UUIDS, build_library
from tests.support.programs import TOKEN

ENGINE = "chat-engine"
SIDECAR = "chat-enginewatch"
_FIELDS = {"metadata.name": "chat", "spec.nodeName": "node-1", "status.podIP": "127.0.0.1"}


def play(host, folder, llama_server, model):
    pod = yaml.safe_load((DEPLOY / "kubernetes/engine-pod.yaml").read_text())
    spec = pod["spec"]
    (sidecar,), (engine,) = spec["initContainers"], spec["containers"]
    _use_llama_server(spec, engine, llama_server, model)
    _simulate_nvidia_s_runtime(spec, engine, sidecar, folder)
    _do_what_podman_leaves_out(spec, sidecar, folder)
    token = base64.b64encode(TOKEN.encode()).decode()
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "enginewatch"}}
    (manifest := folder / "pod.yaml").write_text(
        yaml.safe_dump_all([secret | {"data": {"token": token}}, pod])
    )
    host.podman("kube", "play", "--network=none", manifest)


def _use_llama_server(spec, engine, program, model):
    engine["image"] = BASE
    engine["imagePullPolicy"] = "Never"
    options = "--host 127.0.0.1 --port 8000 --offline -t 1 -c 4096 -np 1"
    engine["args"] = [program, "-m", str(model), *options.split()]
    for path in (Path(program).parents[1], model):
        _mount(spec, engine, path, path)


def _simulate_nvidia_s_runtime(spec, engine, sidecar, folder):
    """The device plugin names the engine's GPU, and the runtime brings NVML to who asks for it."""
    del engine["resources"]["limits"]["nvidia.com/gpu"]
    engine["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": UUIDS[1]})
    if any(variable["name"] == "NVIDIA_VISIBLE_DEVICES" for variable in sidecar["env"]):
        library = build_library(folder)
        _mount(spec, sidecar, library, "/usr/lib/libnvidia-ml.so.1")
        _mount(spec, sidecar, library, "/dev/nvidiactl")


def _do_what_podman_leaves_out(spec, sidecar, folder):
    # Podman has no native sidecars, so ours is an ordinary container that comes first.
    assert sidecar.pop("restartPolicy") == "Always"
    assert not {"startupProbe", "readinessProbe"} & sidecar.keys(), "the engine would wait for it"
    spec["containers"].insert(0, spec.pop("initContainers")[0])
    # It knows few of a pod's fields, and does not expand $(NAME).
    values = {
        variable["name"]: _FIELDS[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        for variable in sidecar["env"]
        if "fieldRef" in variable.get("valueFrom", {})
    }
    sidecar["env"] = [variable for variable in sidecar["env"] if variable["name"] not in values]
    sidecar["args"] = [
        re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], word) for word in sidecar["args"]
    ]
    # It has no Services.
    (folder / "hosts").write_text("127.0.0.1 enginewatch\n")
    _mount(spec, sidecar, folder / "hosts", "/etc/hosts")
    # The test restarts the containers itself, so that it can look at each state for long enough.
    spec["restartPolicy"] = "Never"
    sidecar["args"] += ["--interval=0.3", "--stall-after=4", "--calibrate=never", "--canary=0"]


def _mount(spec, container, source, target):
    name = f"file-{len(spec['volumes'])}"
    spec["volumes"].append({"name": name, "hostPath": {"path": str(source)}})
    container["volumeMounts"].append({"name": name, "mountPath": str(target), "readOnly": True})
