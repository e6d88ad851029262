"""The steps of `make test-gpu`, in their order. tests/gpu/run starts them.

With GPU=simulated, PyTorch runs on the CPU and the driver is simulated.
"""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from benchmarks.clients import ask
from tests.gpu.machine import Machine
from tests.support.programs import PATIENCE, Programs, wait_for
from tests.support.watching import Watched, body, both_kinds

MIB = 2**20
SETTINGS = (
    "power.limit",
    "compute_mode",
    "persistence_mode",
    "mig.mode.current",
    "ecc.mode.current",
)
# Our field, nvidia-smi's, its unit in ours, and how far apart they may be in its unit.
# It rounds memory to MiB. The larger margins are for what moves between two readings.
FIGURES = (
    ("memory_total", "memory.total", MIB, 1),
    ("memory_reserved", "memory.reserved", MIB, 1),
    ("memory_used", "memory.used", MIB, 8),
    ("utilization", "utilization.gpu", 0.01, 10),
    ("power", "power.draw", 1, 15),
    ("power_limit", "enforced.power.limit", 1, 0.01),
    ("power_limit_default", "power.default_limit", 1, 0.01),
    ("temperature", "temperature.gpu", 1, 3),
    ("clock", "clocks.current.sm", 1, 30),
    ("clock_max", "clocks.max.sm", 1, 0),
    ("ecc_corrected", "ecc.errors.corrected.volatile.total", 1, 0),
    ("ecc_uncorrected", "ecc.errors.uncorrected.volatile.total", 1, 0),
    ("pcie_generation", "pcie.link.gen.current", 1, 0),
    ("pcie_generation_max", "pcie.link.gen.max", 1, 0),
    ("pcie_width", "pcie.link.width.current", 1, 0),
    ("pcie_width_max", "pcie.link.width.max", 1, 0),
)
# What deploy/kubernetes/engine-pod.yaml requests for the sidecar.
SIDECAR_MEMORY = 96 * MIB
# Its cache would take 64 TiB or more, so it fails at once and takes nothing from other programs.
TOO_MANY_TOKENS = 2**40


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("gpu"))
    machine = Machine(programs, os.environ.get("GPU", ""))
    settings = machine.gpus(*SETTINGS)
    yield machine
    for program in programs.started:
        program.end()
    assert machine.gpus(*SETTINGS) == settings
    for program in programs.started:
        assert "Traceback" not in program.stderr, program.stderr


@pytest.fixture(scope="module")
def server(machine):
    """It can see every whole GPU, and runs on ours, which comes first."""
    visible = ",".join(sorted(machine.whole, key=lambda uuid: uuid != machine.uuid))
    program = (sys.executable, Path(__file__).with_name("server.py"))
    device = "cpu" if machine.simulation else "cuda"
    try:
        server = Watched(
            machine.programs,
            lambda port: [*program, device, port],
            lambda _: {"CUDA_VISIBLE_DEVICES": visible},
        )
    except AssertionError:
        pytest.fail(
            f"The server did not start:\n{(machine.programs.folder / 'engine.log').read_text()}"
        )
    if machine.simulation:
        machine.simulation.show_on_second_gpu(server.engine.process.pid)
    return server


@pytest.fixture(scope="module")
def sidecar(server):
    """It calibrates after a quiet minute, in which the first steps run."""
    load = ("--max-concurrency", 8, "--input-tokens", 16, "--output-tokens", 16, "--budget", 60)
    return server.start_sidecar("--calibrate", "idle", "--stall-after", 5, *load)


def used_gpus(gpus):
    return {gpu["uuid"] for gpu in gpus or () if gpu["used"]}


def expected_gpus(machine, server):
    """Where the driver does not show the server's process, all that it can see count as its own."""
    is_shown = server.engine.process.pid in machine.pids_on_the_gpu()
    return {machine.uuid} if is_shown else set(machine.whole)


@pytest.mark.usefixtures("sidecar")
def test_the_gpus_have_nvidia_smi_s_uuids_and_names(machine):
    ours = machine.gpu_command()["gpus"]
    theirs = machine.gpus("index", "uuid", "name", "pci.bus_id")
    print(*theirs, sep="\n")
    assert [[str(gpu["index"]), gpu["uuid"], gpu["name"], gpu["pci_bus_id"]] for gpu in ours] == [
        list(gpu.values()) for gpu in theirs
    ]


def test_the_probe_measures_the_device(machine):
    if machine.simulation:
        printed = machine.gpu_command("--probe", env=machine.simulation.without_gpus)
    else:
        printed = machine.gpu_command("--probe", "--device", machine.uuid)
    (probe,) = printed["probes"]
    print(probe)
    assert probe["device"] == ("cpu" if machine.simulation else machine.uuid)
    assert probe["correct"] is True
    assert 0 < probe["matmul_tflops"] < 10_000
    assert 0 < probe["memory_bandwidth"] < 50e12
    assert machine.simulation or probe["host_to_device_bandwidth"] > 0


def disagreements(machine):
    """Read both once, and return what differs, by the GPU and our field."""
    ours = {gpu["uuid"]: gpu for gpu in machine.gpu_command()["gpus"]}
    print(ours[machine.uuid])
    found = {}
    for theirs in machine.gpus("uuid", *(figure[1] for figure in FIGURES)):
        uuid = theirs["uuid"]
        for field, name, unit, margin in FIGURES:
            text = theirs[name]
            expected = text and pytest.approx(float(text) * unit, abs=margin * unit)
            if uuid in machine.whole and ours[uuid][field] != expected:
                found[uuid, field] = f"we read {ours[uuid][field]}, and {name} is {text}"
    return found


@pytest.mark.usefixtures("server")
def test_nvml_s_figures_agree_with_nvidia_smi(machine):
    lasting = disagreements(machine)
    # A figure that moves gets four more chances.
    for _ in range(4):
        if lasting:
            lasting = {key: text for key, text in disagreements(machine).items() if key in lasting}
    assert lasting == {}


def test_a_process_uses_the_gpu_that_it_runs_on_and_none_that_it_cannot_see(machine, server):
    if not machine.simulation:
        assert f"The model is on {machine.uuid}" in server.log.read_text()
    printed = machine.gpu_command("--pid", server.engine.process.pid)
    assert used_gpus(printed["gpus"]) == expected_gpus(machine, server)
    blind = machine.programs.start("sleep", 600, env={"CUDA_VISIBLE_DEVICES": ""})
    printed = machine.gpu_command("--pid", blind.process.pid)
    assert {gpu["used"] for gpu in printed["gpus"]} == {False}


def test_the_sidecar_calibrates_the_server_and_finds_its_gpu(machine, server, sidecar):
    status = wait_for(
        lambda: (status := sidecar.status())["calibration"] and status,
        patience=4 * PATIENCE,
        explain=lambda: sidecar.stderr,
    )
    calibration = status["calibration"]
    print(calibration["sustained"], calibration["throttle_reasons"])
    assert calibration["error"] is None
    assert calibration["sustained"]["output_tokens_per_second"] > 0
    assert {run["failed"] for run in calibration["runs"]} == {0}
    status = sidecar.until(lambda status: used_gpus(status["gpus"]))
    assert used_gpus(status["gpus"]) == expected_gpus(machine, server)
    assert machine.uuid in sidecar.get("/metrics").text
    sidecar.until_health("ok")


def test_the_sidecar_counts_the_server_s_requests(server, sidecar):
    before = sidecar.until(lambda status: not status["requests"]["open"])["requests"]["arrivals"]
    outcomes = Counter(ask(server.route, each, PATIENCE) for each in both_kinds(8) * 5)
    assert outcomes == {"finished": 10}
    sidecar.until(lambda status: status["requests"]["arrivals"] == before + 10)


def test_the_sidecar_is_small_with_the_driver_loaded_and_has_no_context(machine, sidecar):
    sidecar.until(lambda status: status["gpus"])
    process = psutil.Process(sidecar.process.pid)
    libraries = " ".join(each.path for each in process.memory_maps())
    memory = process.memory_info().rss
    print(f"The sidecar takes {memory / MIB:.1f} MiB.")
    assert "libnvidia-ml" in libraries
    assert "libtorch" not in libraries
    assert memory < SIDECAR_MEMORY
    assert process.pid not in machine.pids_on_the_gpu()


def is_explained_as_stopped(status):
    return status["hang"] and "is stopped" in status["hang"]["summary"]


def test_a_frozen_server_is_stalled_until_it_is_thawed(server, sidecar):
    engine = server.engine.process
    engine.send_signal(signal.SIGSTOP)
    try:
        clients = server.clients(both_kinds(4), rate=10, patience=3 * PATIENCE, most=2)
        sidecar.until_health("stalled")
        hang = sidecar.until(is_explained_as_stopped)["hang"]
    finally:
        engine.send_signal(signal.SIGCONT)
    print(hang["summary"], hang["note"] or "")
    assert hang["suspects"] == [engine.pid]
    functions = [frame["function"] for group in hang["groups"] for frame in group["frames"]]
    assert "run_batches" in functions or "CAP_SYS_PTRACE" in hang["note"]
    assert clients.wait() == {"finished": 2}
    sidecar.until(lambda status: status["health"]["state"] in ("ok", "degraded"))


def test_running_out_of_memory_is_named_and_is_no_fault_of_the_gpu(machine, server, sidecar):
    assert ask(server.route, body(TOO_MANY_TOKENS), PATIENCE) != "finished"
    assert server.engine.process.wait(PATIENCE) != 0
    status = sidecar.until_health("failed")
    print(status["failure"])
    assert status["failure"]["kind"] == "oom"
    lacking = "host memory" if machine.simulation else "GPU memory"
    assert lacking in status["failure"]["hint"]
    (gpu,) = (gpu for gpu in status["gpus"] if gpu["uuid"] == machine.uuid)
    assert not gpu["lost"]
    assert not gpu["fault_xids"]
