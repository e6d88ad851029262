"""The probe, with real torch on the CPU."""

import importlib.util
import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from agent.errors import CommandError
from agent.host.gpus.probe import NEEDED_MEMORY, probe
from agent.host.gpus.vendors import open_driver
from agent.schema.hardware import Gpu
from tests.support.programs import lacking

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    if importlib.util.find_spec("torch") is None:
        lacking("needs torch: make test-slow EXTRAS=dev,gpu")


@pytest.fixture
def no_gpu():
    if open_driver().read():
        pytest.skip("this machine has a GPU")


def test_no_gpu_is_a_plain_message(programs, no_gpu):
    done = programs.run("gpu", "--json")
    assert (done.returncode, json.loads(done.stdout)["gpus"]) == (0, None)
    assert "No GPU is visible" in done.stderr
    assert programs.run("gpu", "--device", "GPU-1").returncode == 2


def test_without_a_gpu_it_measures_the_cpu(programs, torch, no_gpu):
    (result,) = json.loads(programs.run("gpu", "--probe", "--json").stdout)["probes"]
    assert (result["device"], result["correct"], result["error"]) == ("cpu", True, None)
    assert (result["matmul_tflops"] > 0, result["memory_bandwidth"] > 0) == (True, True)
    assert result["host_to_device_bandwidth"] is None


def test_a_wrong_product_is_noticed(torch):
    script = (
        "import torch; from agent.host.gpus.probe_child import agrees;"
        "a = torch.randn(64, 64); b = a @ a; print(agrees(a, a, b)); b[0, 3] += 5; print(agrees(a, a, b))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output.split() == ["True", "False"]


def test_refusals_and_the_time_limit(torch):
    full = Gpu("GPU-0", id="GPU-0", memory_total=NEEDED_MEMORY, memory_used=1)
    absent = Gpu("GPU-0", id="GPU-0", memory_total=NEEDED_MEMORY, memory_used=0)
    errors = [each.error for each in (*probe([full, absent]), *probe([], time_limit=0.01))]
    for error, words in zip(
        errors, ("free memory", "cannot use this GPU", "within 0.01 s"), strict=True
    ):
        assert words in error


@pytest.fixture
def broken_torch(monkeypatch, tmp_path):
    """A simulated torch, which fails on import with an error of several lines, as CUDA's are."""
    error = "CUDA error: no kernel image is available\\nCompile with `TORCH_USE_CUDA_DSA`.\\n"
    (tmp_path / "torch.py").write_text(f'raise RuntimeError("{error}")')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return "RuntimeError: CUDA error: no kernel image is available"


def test_the_first_line_of_torch_s_error_is_reported(broken_torch):
    assert probe([])[0].error == broken_torch


def test_free_memory_is_the_host_s_where_unified_and_excludes_the_reserve(
    broken_torch, monkeypatch
):
    def error(available, **figures):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
        return probe([Gpu("GPU-0", id="GPU-0", **figures)])[0].error

    assert error(NEEDED_MEMORY, unified_memory=True) == broken_torch  # so it was started
    assert "1.0 GiB of free memory" in error(2**30, unified_memory=True)
    reserved = {"memory_total": NEEDED_MEMORY, "memory_used": 0, "memory_reserved": 2**30}
    assert "2.0 GiB of free memory" in error(2**40, **reserved)


def test_no_torch_is_a_plain_message(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(CommandError, match="'gpu' extra"):
        probe([])


def test_the_sidecar_probes_before_the_engine_and_never_loads_torch(programs, torch, no_gpu):
    sidecar = programs.sidecar("--probe-gpus", "--", "sleep", 100)
    status = sidecar.until(lambda status: status["host"])
    assert (status["gpu_probes"][0]["correct"], status["host"]["disk_free"] > 0) == (True, True)
    loaded = [each.path for each in sidecar.child("agent.sidecar.main").memory_maps()]
    assert (any("orjson" in path for path in loaded), any("torch" in path for path in loaded)) == (
        True,
        False,
    )
