"""Measures devices with torch, each in a child process that has a time limit."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence

import msgspec
import psutil

from agent.errors import missing_extra
from agent.schema.hardware import Gpu, Probe
from parsers.redact import redact

TIME_LIMIT = 120.0
# A CUDA context and the probe's tensors, with as much again to spare.
NEEDED_MEMORY = 3 * 2**30
_AMD_UUID = re.compile(r"GPU-[0-9a-f]{16}")
_CHILD = "agent.host.gpus.probe_child"


def probe(gpus: Sequence[Gpu], time_limit: float = TIME_LIMIT) -> list[Probe]:
    """With no GPU, the CPU."""
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("The probe, which uses torch,", "gpu")
    if not gpus:
        return [_in_child("cpu", time_limit)]
    return [_refusal(gpu) or _in_child(str(gpu.uuid), time_limit) for gpu in gpus]


def _refusal(gpu: Gpu) -> Probe | None:
    if gpu.uuid is None or gpu.lost or _AMD_UUID.fullmatch(gpu.uuid):
        why = "Only an NVIDIA GPU that responds can be probed."
    elif gpu.mig_uuids:
        why = "The GPU is split into MIG instances, whose free memory is not known."
    elif (free := _free_memory(gpu)) is None:
        why = "The GPU's free memory is not known, and an engine may need all of it."
    elif free < NEEDED_MEMORY:
        why = (
            f"The GPU has {free / 2**30:.1f} GiB of free memory and the probe needs "
            f"{NEEDED_MEMORY // 2**30} GiB. Probe it before an engine starts."
        )
    else:
        return None
    return Probe(device=gpu.id or "unknown", name=gpu.name, error=f"The probe was not run. {why}")


def _free_memory(gpu: Gpu) -> int | None:
    if gpu.unified_memory:
        return psutil.virtual_memory().available
    if gpu.memory_total is None or gpu.memory_used is None:
        return None
    return gpu.memory_total - gpu.memory_used - (gpu.memory_reserved or 0)


def _cause(errors: str) -> str:
    """The first line of the error. torch follows it with general advice on debugging."""
    _, header, rest = errors.rpartition("Traceback (most recent call last):\n")
    if header:
        return next((line for line in rest.splitlines() if line[:1].strip()), "")
    _, header, rest = errors.partition("what():")  # an uncaught C++ exception
    return rest.strip().partition("\n")[0] if header else errors.strip().rpartition("\n")[2]


def _in_child(device: str, time_limit: float) -> Probe:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", _CHILD, device],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "" if device == "cpu" else device},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        output, errors = child.communicate(timeout=time_limit)
    except subprocess.TimeoutExpired:
        return Probe(device=device, error=f"The probe did not finish within {time_limit:g} s.")
    finally:
        child.kill()  # and no wait: a process that hangs in the driver may never end
    if child.returncode == 0:
        return msgspec.json.decode(output.splitlines()[-1], type=Probe)
    cause = _cause(errors.decode(errors="replace"))
    return Probe(
        device=device,
        error=redact(cause) or f"The probe exited with status {child.returncode}.",
    )
