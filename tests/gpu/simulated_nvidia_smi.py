"""The queries of a simulated `nvidia-smi`, for the GPUs of simulated_nvml.c. It can set nothing."""

import os
import sys
from pathlib import Path

BOTH = {
    "name": "Simulated GPU",
    "memory.total": "46068",
    "memory.reserved": "609",
    "memory.used": "2000",
    "memory.free": "43460",
    "utilization.gpu": "40",
    "power.draw": "71.50",
    "enforced.power.limit": "300.00",
    "power.limit": "300.00",
    "power.default_limit": "350.00",
    "temperature.gpu": "45",
    "clocks.current.sm": "1200",
    "clocks.max.sm": "2500",
    "pcie.link.gen.current": "3",
    "pcie.link.gen.max": "4",
    "pcie.link.width.current": "8",
    "pcie.link.width.max": "16",
    "mig.mode.current": "[N/A]",
    "compute_mode": "Default",
    "persistence_mode": "Disabled",
}
EACH = {
    "index": ("0", "1"),
    "uuid": (
        "GPU-aaaaaaaa-0000-0000-0000-000000000000",
        "GPU-bbbbbbbb-0000-0000-0000-000000000000",
    ),
    "pci.bus_id": ("00000000:01:00.0", "00000000:02:00.0"),
    "ecc.mode.current": ("Enabled", "[N/A]"),
    "ecc.errors.corrected.volatile.total": ("7", "[N/A]"),
    "ecc.errors.uncorrected.volatile.total": ("0", "[N/A]"),
}


def main(query, form):
    assert form == "--format=csv,noheader,nounits"
    subject, _, fields = query.partition("=")
    gpus = [BOTH | {name: values[index] for name, values in EACH.items()} for index in range(2)]
    pids = Path(os.environ["SIMULATED_GPU_PROCESSES"]).read_text().split()
    processes = [{"gpu_uuid": gpus[1]["uuid"], "pid": pid} for pid in pids]
    for row in {"--query-gpu": gpus, "--query-compute-apps": processes}[subject]:
        print(", ".join(row[field] for field in fields.split(",")))


if __name__ == "__main__":
    main(*sys.argv[1:])
