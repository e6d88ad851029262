"""The list of GPU vendors. A vendor's module is imported only if its files are on the machine."""

import importlib
from pathlib import Path

from agent.host.gpus.driver import GpuDriver

ROOT = Path("/")
# Each key is a module of this package that has a class `Driver`. The first that is found is used.
VENDORS = {
    # WSL has only dxg, and Jetson has only nvmap. nvidia-modprobe makes the files when first used.
    "nvidia": (
        "dev/nvidia*",
        "proc/driver/nvidia",
        "dev/dxg",
        "dev/nvmap",
        "usr/bin/nvidia-modprobe",
    ),
    "ascend": ("dev/davinci*",),
    # It comes last, since many processors have such a GPU built in.
    "amd": (
        "sys/module/amdgpu",
        "sys/class/drm/card*/device/mem_info_*",
        "sys/class/drm/card*/device/gpu_busy_percent",
    ),
}


def open_driver() -> GpuDriver:
    for vendor, patterns in VENDORS.items():
        if any(any(ROOT.glob(pattern)) for pattern in patterns):
            driver: GpuDriver = importlib.import_module(f"{__package__}.{vendor}").Driver()
            return driver
    return GpuDriver()
