"""A simulated NVIDIA driver: a library in place of NVML, and an `nvidia-smi` that agrees with it."""

import subprocess
import sys
from pathlib import Path

from tests.gpu import simulated_nvidia_smi
from tests.support.programs import outside_program

UUIDS = simulated_nvidia_smi.EACH["uuid"]
# Python runs this at its start, so that enginewatch looks for device files in our folder.
_SITECUSTOMIZE = """
import os, pathlib
from agent.host.gpus import vendors
vendors.ROOT = pathlib.Path(os.environ["SIMULATED_ROOT"])
"""


def build_library(folder):
    """Return the path of the library."""
    compiler = outside_program("cc", "CC", "apt-get install gcc")
    source = Path(__file__).with_name("simulated_nvml.c")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


class SimulatedDriver:
    def __init__(self, folder):
        (folder / "dev").mkdir(parents=True)
        (folder / "dev/nvidiactl").touch()
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._processes = folder / "processes"
        self._processes.touch()
        self.nvidia_smi = [sys.executable, "-IS", simulated_nvidia_smi.__file__]
        self.environment = {
            "LD_LIBRARY_PATH": str(build_library(folder).parent),
            "PYTHONPATH": str(folder),
            "SIMULATED_ROOT": str(folder),
            "SIMULATED_GPU_PROCESSES": str(self._processes),
        }
        # With this added, a program finds no GPU, even on a machine that has one.
        self.without_gpus = {"SIMULATED_ROOT": str(folder / "nothing")}

    def show_on_second_gpu(self, pid):
        self._processes.write_text(f"{pid}\n")
