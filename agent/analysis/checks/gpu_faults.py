"""Hardware faults of the GPUs that an engine uses, or may use."""

from msgspec.structs import replace

from agent.analysis.checks.check import Check
from agent.schema.hardware import Gpu, engine_gpus, gpu_fault, own_gpus, title_of
from agent.schema.problems import Problem


def engine_fault(gpus: list[Gpu] | None) -> Problem | None:
    """Return a fault that is certain to be on one of the engine's GPUs."""
    faults = [gpu_fault(gpu) for gpu in engine_gpus(gpus)]
    if faults and all(faults):
        return faults[0]
    return next(filter(None, map(gpu_fault, own_gpus(gpus))), None)


def host_fault(gpus: list[Gpu] | None) -> Problem | None:
    """Return a fault on a GPU that may be the engine's, or may be another program's."""
    fault = next(filter(None, map(gpu_fault, engine_gpus(gpus))), None)
    if fault is None or engine_fault(gpus):
        return None
    doubt = "The host has a faulty GPU, which this engine may not be using."
    return replace(fault, text=f"{doubt} {fault.text}")


def crash_evidence(gpus: list[Gpu] | None) -> list[str]:
    """Return the recent errors of the engine's GPUs as sentences, with hardware faults first."""
    found = [(gpu, error) for gpu in engine_gpus(gpus) for error in gpu.errors if error.is_recent]
    lines = []
    for gpu, error in sorted(found, key=lambda pair: not pair[1].is_fault):
        line = f"{title_of(gpu)} reported {error.code} in the last ten minutes: {error.meaning}."
        doubt = "" if gpu in own_gpus(gpus) else "The engine may not be using this GPU."
        lines.append(" ".join(filter(None, (line, error.hint, doubt))))
    return lines


GPU_FAULT = Check("gpu_fault", find_fault=engine_fault, degrades=True)
HOST_GPU_FAULT = Check("host_gpu_fault", find_fault=host_fault)
