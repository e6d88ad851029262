"""What is known of a worker's hardware. Power is in watts and temperature in degrees Celsius."""

from typing import NamedTuple

import msgspec


class Host(msgspec.Struct):
    name: str | None = None
    cpus: int | None = None
    memory_total: int | None = None
    memory_available: int | None = None
    cpu_usage: float | None = None
    # Of the file system that holds the state folder.
    disk_total: int | None = None
    disk_free: int | None = None


class ProcessTree(msgspec.Struct):
    """The process that listens on the engine's port, and its descendants."""

    pid: int
    processes: int | None = None
    cpu_cores: float | None = None
    # Resident memory, added up: pages that they share count once for each.
    memory: int | None = None
    # The ids of those that a signal or a debugger has stopped, and of those in disk wait.
    stopped: list[int] = []
    in_disk_wait: list[int] = []


class Gpu(msgspec.Struct):
    uuid: str | None = None
    name: str | None = None
    memory_total: int | None = None
    power_limit: float | None = None
    # The UUID, or HOST:INDEX for a device that has none.
    id: str | None = None
    # The driver's, which need not be any process's.
    index: int | None = None
    pci_bus_id: str | None = None
    mig_uuids: list[str] = []
    # Whether the engine uses it. None if that is not known.
    used: bool | None = None
    # Without `memory_reserved`, except on drivers that are too old to report that.
    memory_used: int | None = None
    utilization: float | None = None
    power: float | None = None
    power_limit_default: float | None = None
    temperature: float | None = None
    throttle_reasons: list[str] | None = None
    # Since the driver was loaded.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    # The driver's error codes of the last ten minutes.
    xids: list[int] | None = None
    pcie_generation: int | None = None
    pcie_generation_max: int | None = None
    pcie_width: int | None = None
    pcie_width_max: int | None = None
    # It has fallen off the bus. Its identity and limits are then the last that were read.
    lost: bool | None = None
    # The driver refuses to use it until it is reset.
    needs_reset: bool | None = None
    # The driver says that the machine must be rebooted to recover it.
    needs_reboot: bool | None = None
    # Xids that mean a hardware fault, since the sidecar started. Time does not clear them.
    fault_xids: list[int] | None = None
    # Faulty memory will be replaced by spare rows (on older GPUs, retired) at the next reset.
    remap_pending: bool | None = None
    # Faulty memory could not be replaced.
    remap_failed: bool | None = None
    # What the driver keeps for itself.
    memory_reserved: int | None = None
    # It reports no memory of its own, as when it shares the host's.
    unified_memory: bool | None = None
    # Of the streaming multiprocessors, in MHz.
    clock: int | None = None
    clock_max: int | None = None


class Probe(msgspec.Struct, kw_only=True):
    """What torch measured on one device. Bandwidths are in bytes a second."""

    # A UUID, or "cpu".
    device: str
    name: str | None = None
    dtype: str | None = None
    matmul_tflops: float | None = None
    memory_bandwidth: float | None = None
    host_to_device_bandwidth: float | None = None
    # Whether its product agreed with one in double precision on the CPU.
    correct: bool | None = None
    # Why it was refused, or what went wrong.
    error: str | None = None


def engine_gpus(gpus: list[Gpu] | None) -> list[Gpu]:
    """All that the engine may be using."""
    return [gpu for gpu in gpus or () if gpu.used is not False]


def own_gpus(gpus: list[Gpu] | None) -> list[Gpu]:
    """The GPUs that the engine is known to use. If it can use only one, that is its own."""
    candidates = engine_gpus(gpus)
    return candidates if len(candidates) == 1 else [gpu for gpu in candidates if gpu.used]


class GpuFault(NamedTuple):
    # One of: lost, remap_failed, needs_reset, needs_reboot, xid, remap_pending.
    id: str
    message: str
    hint: str


class _XidClass(NamedTuple):
    codes: frozenset[int]
    meaning: str
    hint: str
    is_fault: bool = False


OFF_THE_BUS = 79
_RESET = (
    "Stop the engine and the sidecar, then reset the GPU with 'nvidia-smi --gpu-reset' or reboot. "
    "If the error returns, have the GPU inspected."
)
_REBOOT = "Reboot the machine. If the error returns, have its power, cooling and GPU inspected."
# Grouped by the first action in NVIDIA's Xid catalogue.
_XID_CLASSES = (
    _XidClass(frozenset({OFF_THE_BUS}), "the GPU has fallen off the bus", _REBOOT, True),
    _XidClass(frozenset({151}), "an error that needs a reboot", _REBOOT, True),
    _XidClass(frozenset({48, 64, 95, 140}), "a memory error that needs a reset", _RESET, True),
    _XidClass(
        frozenset({46, 62, 110, 119, 120, 136, 143, 155, 156, 158}),
        "an error that needs a reset",
        _RESET,
        True,
    ),
    _XidClass(
        frozenset({54, 74}),
        "a problem with the GPU's power or links",
        "Have the GPU, its power cables and its NVLink connections inspected.",
        True,
    ),
    # The catalogue says to reset for 109, but programs cause it too, and NVIDIA's own Kubernetes
    # plugin ignores it. Whether 144 to 150 are serious depends on a sub-code that NVML omits.
    _XidClass(frozenset({109}), "a context switch timed out", "If it returns, reset the GPU."),
    _XidClass(
        frozenset(range(144, 151)),
        "an NVLink error",
        "The kernel log (dmesg) shows whether it was fatal.",
    ),
    _XidClass(
        frozenset({142}),
        "an error of the video encoder, which inference does not use",
        "If it returns, have the GPU inspected.",
    ),
    _XidClass(
        frozenset({154}),
        "the driver has changed the action that the GPU needs to recover",
        "'nvidia-smi --query' shows it under GPU Recovery Action.",
    ),
    _XidClass(
        frozenset({94}),
        "a memory error that affected only the running program",
        "Restart the engine.",
    ),
    _XidClass(
        frozenset(
            {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 139}.union(
                range(68, 73), range(82, 87), range(96, 106), range(126, 136)
            )
        ),
        "an error that is usually caused by the program, not the hardware",
        "Restart the engine.",
    ),
    _XidClass(frozenset({45}), "the driver cleaned up after a program ended or failed", ""),
    _XidClass(
        frozenset(
            {37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161}
        ),
        "an event that needs no action by itself",
        "",
    ),
)
_OTHER_XID = _XidClass(frozenset(), "a driver error", "Look it up in NVIDIA's Xid catalogue.")
# A limit or a clock counts as lowered below this share of the usual one.
_LOWERED = 0.9
_BUSY = 0.5


def _xid_class(xid: int) -> _XidClass:
    return next((each for each in _XID_CLASSES if xid in each.codes), _OTHER_XID)


def is_hardware_xid(xid: int) -> bool:
    return _xid_class(xid).is_fault


def _title(gpu: Gpu) -> str:
    name = gpu.uuid or gpu.id
    return "A GPU" if name is None else name if name.startswith("GPU") else f"GPU {name}"


def gpu_fault(gpu: Gpu) -> GpuFault | None:
    """The GPU's most serious hardware fault. Errors that programs cause do not count."""
    title = _title(gpu)
    if gpu.lost:
        return GpuFault("lost", f"{title} has fallen off the bus.", _REBOOT)
    if gpu.remap_failed:
        message = f"{title} has faulty memory that could not be remapped."
        return GpuFault("remap_failed", message, "Take the GPU out of service and replace it.")
    if gpu.needs_reboot:
        return GpuFault("needs_reboot", f"{title} cannot recover without a reboot.", _REBOOT)
    if gpu.needs_reset:
        return GpuFault("needs_reset", f"{title} cannot be used until it is reset.", _RESET)
    faults = fault_xids(gpu)
    for kind in _XID_CLASSES:
        if kind.is_fault and (xids := faults & kind.codes):
            return GpuFault("xid", f"{title} reported Xid {min(xids)}: {kind.meaning}.", kind.hint)
    if gpu.remap_pending:
        message = f"{title} has faulty memory that will be remapped at its next reset."
        return GpuFault("remap_pending", message, _RESET)
    return None


def engine_fault(gpus: list[Gpu] | None) -> GpuFault | None:
    """A hardware fault that is certain to be on one of the engine's GPUs."""
    faults = [gpu_fault(gpu) for gpu in engine_gpus(gpus)]
    if faults and all(faults):
        return faults[0]
    return next(filter(None, map(gpu_fault, own_gpus(gpus))), None)


def host_fault(gpus: list[Gpu] | None) -> GpuFault | None:
    """A hardware fault on a GPU that may be the engine's, or may be another program's."""
    if engine_fault(gpus):
        return None
    fault = next(filter(None, map(gpu_fault, engine_gpus(gpus))), None)
    return fault and fault._replace(
        message=f"The host has a faulty GPU, which this engine may not be using. {fault.message}"
    )


def all_xids(gpu: Gpu) -> set[int]:
    return {*(gpu.fault_xids or ()), *(gpu.xids or ())}


def fault_xids(gpu: Gpu) -> set[int]:
    """Its Xids without those that programs cause."""
    if not (seen := all_xids(gpu)):
        return set()
    return {xid for kind in _XID_CLASSES if kind.is_fault for xid in seen & kind.codes}


def gpu_slowdown(gpu: Gpu) -> str | None:
    """Why the GPU is slower than a healthy one, as words that can follow "slowed by".

    A healthy GPU reaches its default power limit under load, so that does not count.
    """
    reasons = gpu.throttle_reasons or ()
    if "thermal" in reasons:
        return "overheating" + (f" ({gpu.temperature:.0f} °C)" if gpu.temperature else "")
    if "power_brake" in reasons:
        return "the power supply's brake signal"
    if "hardware_slowdown" in reasons:
        return "its protection against heat or power faults"
    clock, most, is_busy = gpu.clock, gpu.clock_max, (gpu.utilization or 0) >= _BUSY
    is_clock_low = bool(is_busy and clock and most and clock < _LOWERED * most)
    limit, default = gpu.power_limit, gpu.power_limit_default
    if "power_cap" in reasons and limit and default and limit < _LOWERED * default:
        return f"a power limit of {limit:.0f} W (the default is {default:.0f} W)"
    if "clock_setting" in reasons and is_clock_low:
        return f"a clock setting of {clock} MHz (the maximum is {most} MHz)"
    if "board_limit" in reasons and is_clock_low:
        return f"a limit of its board, to {clock} MHz (the maximum is {most} MHz)"
    return None


def xid_evidence(gpus: list[Gpu] | None) -> list[str]:
    """Lines to attach to a crash: the recent Xids on the engine's GPUs, hardware faults first."""
    found = [(gpu, xid, _xid_class(xid)) for gpu in engine_gpus(gpus) for xid in gpu.xids or ()]
    own = own_gpus(gpus)
    lines = []
    for gpu, xid, kind in sorted(found, key=lambda each: not each[2].is_fault):
        doubt = "" if gpu in own else "The engine may not be using this GPU."
        line = f"{_title(gpu)} reported Xid {xid} in the last ten minutes: {kind.meaning}."
        lines.append(" ".join(filter(None, (line, kind.hint, doubt))))
    return lines
