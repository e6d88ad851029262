"""NVML is replaced here: these tests need no GPU, and say nothing about a real one."""

from types import SimpleNamespace

import pynvml

from agent.core.status import Gpu
from agent.hardware.gpus import list_gpus


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_without_a_driver_the_gpus_are_unknown(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert list_gpus() is None


def test_a_figure_that_a_device_lacks_is_unknown(monkeypatch):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda device: f"GPU-{device}",
        "nvmlDeviceGetName": lambda _: "Example",
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=8),
        "nvmlDeviceGetEnforcedPowerLimit": lambda device: refuse() if device else 250_000,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    assert list_gpus() == [Gpu("GPU-0", "Example", 8, 250), Gpu("GPU-1", "Example", 8, None)]
