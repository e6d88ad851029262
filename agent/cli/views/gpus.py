"""GPUs and their probes in the terminal."""

from agent.cli.views.terminal import console, table
from agent.render.describe import describe_gpu
from agent.render.units import UNKNOWN, number, size
from agent.schema.hardware import Gpu, Probe, gpu_fault


def print_gpus(gpus: list[Gpu]) -> None:
    for gpu in gpus:
        used = {True: ", used by the process", False: ", not used by the process", None: ""}
        console().print(f"{gpu.id}  {gpu.name or UNKNOWN}{used[gpu.used]}", style="bold")
        console().print(f"  {describe_gpu(gpu)}")
        if fault := gpu_fault(gpu):
            console().print(f"  {fault.text} {fault.hint}", style="red")
        for uuid in gpu.mig_uuids:
            console().print(f"  {uuid}")


def print_probes(probes: list[Probe]) -> None:
    shown = table(
        "Device", "TFLOP/s", "Memory bandwidth", "Host to device", "Result", names_first=True
    )
    for probe in probes:
        bandwidths = (probe.memory_bandwidth, probe.host_to_device_bandwidth)
        shown.add_row(
            probe.device,
            f"{number(probe.matmul_tflops)} {probe.dtype or ''}".strip(),
            *(f"{size(each)}/s" if each else UNKNOWN for each in bandwidths),
            {True: "correct", False: "wrong", None: UNKNOWN}[probe.correct],
        )
    if probes:
        console().print(shown)
