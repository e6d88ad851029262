"""Readings and the probe on a real NVIDIA GPU. Without one, these tests are skipped."""

import importlib.util
import json
import subprocess
import sys

import pytest

from agent.host.gpus.vendors import open_driver
from tests.support.programs import wait_for

pytestmark = pytest.mark.slow

MIB = 2**20
# It holds 1 GiB on the first GPU that it can see, and listens as an engine does.
HOLDER = """
import http.server, sys, torch
held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
print(f"port {server.server_port} is open", file=sys.stderr, flush=True)
server.serve_forever()
"""


@pytest.fixture
def uuid():
    """Of the first GPU that is not split by MIG."""
    whole = [gpu.uuid for gpu in open_driver().read() or () if gpu.uuid and not gpu.mig_uuids]
    if not whole or importlib.util.find_spec("torch") is None:
        pytest.skip("needs an NVIDIA GPU and torch: make test-slow EXTRAS=dev,gpu")
    return whole[0]


def hold(programs, uuid):
    holder = programs.start(sys.executable, "-c", HOLDER, env={"CUDA_VISIBLE_DEVICES": uuid})
    return holder.process.pid, holder.says(r"port (\d+) is open")[1]


def nvidia_smi(uuid, query):
    command = ["nvidia-smi", "-i", uuid, query, "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def listed(programs, uuid, *options):
    done = programs.run("gpu", "--json", "--device", uuid, *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("field", "theirs", "unit", "tolerance"),
    [
        ("memory_total", "memory.total", MIB, MIB),
        ("memory_used", "memory.used", MIB, 2 * MIB),
        ("memory_reserved", "memory.reserved", MIB, 2 * MIB),
        ("power_limit", "enforced.power.limit", 1, 0.01),
        ("power_limit_default", "power.default_limit", 1, 0.01),
        ("temperature", "temperature.gpu", 1, 10),
        ("clock_max", "clocks.max.sm", 1, 0),
        ("ecc_uncorrected", "ecc.errors.uncorrected.volatile.total", 1, 0),
        ("pcie_generation_max", "pcie.link.gen.max", 1, 0),
        ("pcie_width_max", "pcie.link.width.max", 1, 0),
    ],
)
def test_a_reading_agrees_with_nvidia_smi(programs, uuid, field, theirs, unit, tolerance):
    def read():
        text = nvidia_smi(uuid, f"--query-gpu={theirs}")
        expected = None if "N/A" in text else pytest.approx(float(text) * unit, abs=tolerance)
        return listed(programs, uuid)["gpus"][0][field], expected

    def agrees():
        ours, expected = read()
        return ours == expected

    # Other tests may take memory between the two readings.
    assert wait_for(agrees, explain=read)


def test_a_process_uses_the_gpu_that_it_runs_on_and_none_that_it_cannot_see(programs, uuid):
    pid, _ = hold(programs, uuid)
    (gpu,) = listed(programs, uuid, "--pid", pid)["gpus"]
    assert (gpu["used"], gpu["memory_used"] > 2**30) == (True, True)
    blind = programs.start("sleep", 100, env={"CUDA_VISIBLE_DEVICES": ""})
    assert listed(programs, uuid, "--pid", blind.process.pid)["gpus"][0]["used"] is False


def test_the_probe_measures_the_gpu(programs, uuid):
    (probe,) = listed(programs, uuid, "--probe")["probes"]
    assert (probe["device"], probe["correct"], probe["error"]) == (uuid, True, None)
    assert min(probe[key] for key in ("matmul_tflops", "host_to_device_bandwidth")) > 0


def test_the_sidecar_finds_the_engine_s_gpu_and_opens_no_context(programs, uuid):
    pid, port = hold(programs, uuid)
    (log := programs.folder / "engine.log").touch()
    options = ("--log", log, "--engine-url", f"http://127.0.0.1:{port}", "--calibrate", "never")
    sidecar = programs.sidecar(*options)
    status = sidecar.until(lambda status: any(gpu["used"] for gpu in status["gpus"] or ()))
    (gpu,) = (each for each in status["gpus"] if each["used"])
    assert (gpu["uuid"], gpu["lost"], gpu["fault_xids"]) == (uuid, False, [])
    assert uuid in sidecar.get("/metrics").text
    on_gpu = set(map(int, nvidia_smi(uuid, "--query-compute-apps=pid").split()))
    if pid not in on_gpu:
        pytest.skip("the driver does not show this PID namespace's processes")
    assert sidecar.process.pid not in on_gpu
