"""A real Triton with Python models on the CPU, against its clients' own count."""

import json
import os
import signal
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.clients import Clients
from tests.support.programs import free_port, http, outside_program, wait_for

pytestmark = pytest.mark.slow

# It answers a 0, fails a negative number, and holds any other while the file HOLD exists.
MODEL = """
import os
import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [answer(request) for request in requests]


def answer(request):
    numbers = triton.get_input_tensor_by_name(request, "IN").as_numpy()
    if numbers[0] < 0:
        raise ValueError("a negative number")
    while numbers[0] and os.path.exists(os.environ["HOLD"]):
        time.sleep(0.1)
    return triton.InferenceResponse([triton.Tensor("OUT", numbers)])
"""
TENSORS = """
input { name: "IN" data_type: TYPE_FP32 dims: 1 }
output { name: "OUT" data_type: TYPE_FP32 dims: 1 }
"""
TWO_STEPS = """
platform: "ensemble"
ensemble_scheduling {
  step { model_name: "echo" model_version: -1
    input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "between" } }
  step { model_name: "echo" model_version: -1
    input_map { key: "IN" value: "between" } output_map { key: "OUT" value: "OUT" } }
}
"""


def body(number):
    return {"inputs": [{"name": "IN", "datatype": "FP32", "shape": [1], "data": [number]}]}


class Triton:
    """The server of the nvidia-pytriton wheel, with a model and an ensemble of it."""

    def __init__(self, programs, model=MODEL):
        how = "in a new virtual environment, pip install --no-deps nvidia-pytriton 'numpy<2'"
        program = Path(outside_program("tritonserver", "TRITONSERVER", how))
        self._programs = programs
        self.log = programs.folder / "engine.log"
        self.hold = programs.folder / "hold"
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.route = f"{self.url}/v2/models/twice/infer"
        self.command = [
            program,
            f"--model-repository={self._write_models(model)}",
            f"--backend-directory={self._link_backend(program.parents[1])}",
            *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"),
            *("--metrics-address=127.0.0.1", f"--metrics-port={free_port()}"),
            *("--allow-gpu-metrics=false", "--exit-timeout-secs=1"),
        ]
        packages = program.parents[3]
        libraries = (packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR"))
        self._environment = {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "HOLD": str(self.hold),
            # Its models import their packages from the first Python on PATH.
            "PATH": f"{packages.parents[2] / 'bin'}:{os.environ['PATH']}",
        }

    def launch(self):
        with self.log.open("ab") as log:
            self.engine = self._programs.start(
                *self.command, env=self._environment, stdout=log, stderr=log
            )
        return self

    def serve(self):
        self.launch()
        wait_for(lambda: "Started Metrics" in self.log.read_text(), explain=self.log.read_text)
        return self

    def ask(self, *numbers, patience=60):
        return Clients(self.route, list(map(body, numbers)), 20, patience, len(numbers))

    def _write_models(self, model):
        models = self._programs.folder / "models"
        for name, config in (("echo", 'backend: "python"'), ("twice", TWO_STEPS)):
            (models / name / "1").mkdir(parents=True)
            (models / name / "config.pbtxt").write_text(config + TENSORS)
        (models / "echo/1/model.py").write_text(model)
        return models

    def _link_backend(self, home):
        backend = self._programs.folder / "backends/python"
        backend.mkdir(parents=True)
        stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
        for file in (*(home / "backends/python").glob("*.*"), *stubs.iterdir()):
            (backend / file.name).symlink_to(file)
        return backend.parent


def agrees(sidecar, outcomes):
    def counts(status):
        return +Counter({name: status["requests"][name] or 0 for name in ("arrivals", *outcomes)})

    return sidecar.until(
        lambda status: counts(status) == Counter(outcomes, arrivals=outcomes.total())
    )


def is_watching(status):
    return status["health"]["state"] == "ok" and status["requests"]["finished"] == 0


def test_a_discovered_triton_is_counted_hung_frozen_and_killed(programs):
    triton = Triton(programs).serve()
    (found,) = json.loads(programs.run("discover", "--json").stdout)["engines"]
    assert (found["backend"], found["url"]) == ("triton", triton.url)

    options = ("--pid", found["pid"], "--stall-after", 4, "--slo-error-ratio", 1)
    sidecar = programs.sidecar(*options, env={"ENGINEWATCH_ENGINE_URL": ""})
    status = sidecar.until(is_watching)
    assert status["model"] == "twice"
    assert status["engine_version"] == http.get(f"{triton.url}/v2").json()["version"]

    outcomes = triton.ask(*[0] * 12, -1, -1, -1).wait()
    assert outcomes.keys() == {"finished", "failed"}
    agrees(sidecar, outcomes)

    triton.hold.touch()
    held = triton.ask(1, 1, 1)
    sidecar.until(lambda status: (status["load"]["waiting"] or 0) >= 1)
    sidecar.until_health("stalled")
    triton.hold.unlink()
    outcomes += held.wait()
    agrees(sidecar, outcomes)
    sidecar.until_health("ok")

    # It is not thawed, since its Python backend then aborts.
    triton.engine.process.send_signal(signal.SIGSTOP)
    outcomes += triton.ask(0, 0, 0, 0, patience=2).wait()
    assert outcomes["abandoned"] == 4
    sidecar.until(lambda status: "is stopped" in status["health"]["reason"])
    assert agrees(sidecar, outcomes)["health"]["state"] == "stalled"

    triton.engine.kill()
    sidecar.until_health("failed")


def test_its_api_alone_counts_requests_without_the_metrics_port(programs):
    triton = Triton(programs)
    triton.command.append("--allow-metrics=false")
    triton.launch()
    wait_for(lambda: http.get(f"{triton.url}/v2/health/ready").ok)
    sidecar = programs.sidecar("--engine-url", triton.url, "--slo-error-ratio", 1)
    assert sidecar.until(is_watching)["backend"] == "triton"
    status = agrees(sidecar, triton.ask(0, 0, 0, -1).wait())
    assert status["requests"]["failed"] == 1
    assert status["load"]["waiting"] is None


def test_a_model_that_cannot_load_is_named_as_the_cause(programs):
    triton = Triton(programs, model="import a_missing_package").launch()
    assert triton.engine.process.wait() == 1
    status = json.loads(programs.run("inspect", triton.log, "--json").stdout)
    assert status["backend"] == "triton"
    assert "No module named 'a_missing_package'" in status["failure"]["message"]
