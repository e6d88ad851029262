"""What is known of a worker's hardware. Power is in watts and temperature in degrees Celsius."""

import msgspec

from agent.schema.problems import Problem

RESET = (
    "Stop the engine and the sidecar, then reset the GPU or reboot. "
    "On NVIDIA, 'nvidia-smi --gpu-reset' resets it, and on AMD 'amd-smi reset --gpureset'. "
    "If the error returns, have the GPU inspected."
)
REBOOT = "Reboot the machine. If the error returns, have its power, cooling and GPU inspected."
# A limit or a clock counts as lowered below this share of the usual one.
_LOWERED = 0.9
_BUSY = 0.5
# The reasons for throttling that a healthy GPU never has, in words that can follow "slowed by".
SLOWDOWNS = {
    "thermal": "overheating",
    "power_brake": "the power supply's brake signal",
    "hardware_slowdown": "its protection against heat or power faults",
    "clock_setting": "a clock setting",
    "board_limit": "a board limit",
}
_OF_THE_CLOCK = ("clock_setting", "board_limit")


class Host(msgspec.Struct):
    name: str | None = None  # The host name.
    cpus: int | None = None  # The number of CPUs.
    memory_total: int | None = None  # Total memory.
    memory_available: int | None = None  # Memory that is available.
    cpu_usage: float | None = None  # The share of CPU time in use.
    # The size of the file system that holds the state folder.
    disk_total: int | None = None
    disk_free: int | None = None  # The free space in that file system.


class ProcessTree(msgspec.Struct):
    """The process that listens on the engine's port, and its descendants."""

    pid: int  # The id of the process that listens.
    processes: int | None = None  # The number of processes.
    cpu_cores: float | None = None
    # Pages that they share count once for each.
    memory: int | None = None
    # The ids of those that a signal or a debugger has stopped.
    stopped: list[int] = []
    in_disk_wait: list[int] = []  # The ids of those that are waiting for a disk.


class GpuError(msgspec.Struct):
    """An error that a GPU's driver has reported."""

    # The vendor's name for it, such as "Xid 79".
    code: str
    meaning: str = ""  # What the code means.
    hint: str = ""  # What to try.
    # True for a fault of the hardware, and not of a program. Time does not clear it.
    is_fault: bool = False
    # True if it happened in the last ten minutes.
    is_recent: bool = False


class Gpu(msgspec.Struct):
    uuid: str | None = None  # Its UUID. Ascend NPUs and some AMD cards have none.
    name: str | None = None  # The product's name.
    memory_total: int | None = None
    power_limit: float | None = None
    # The UUID. A device that has none has HOST:INDEX, or on AMD HOST:PCI-ADDRESS.
    id: str | None = None
    # The driver's index, which may differ from that in any process.
    index: int | None = None
    pci_bus_id: str | None = None  # Its PCI address.
    mig_uuids: list[str] = []  # The UUIDs of its MIG instances.
    # Whether the engine uses it, if that is known.
    used: bool | None = None
    # It excludes `memory_reserved`, if the driver reports that.
    memory_used: int | None = None
    utilization: float | None = None
    power: float | None = None
    power_limit_default: float | None = None  # The default power limit in watts.
    temperature: float | None = None
    throttle_reasons: list[str] | None = None  # Why it is throttled now.
    # Corrected ECC errors since the driver loaded.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    # The errors that its driver has reported, the most serious first.
    errors: list[GpuError] = []
    # NVIDIA's codes of the errors of the last ten minutes.
    xids: list[int] | None = None
    pcie_generation: int | None = None  # The current generation of its PCIe link.
    pcie_generation_max: int | None = None  # The highest generation of that link.
    pcie_width: int | None = None
    pcie_width_max: int | None = None  # The greatest width of that link in lanes.
    # Its identity and limits are then the last that were read.
    lost: bool | None = None
    # True if the driver refuses to use it until it is reset.
    needs_reset: bool | None = None
    # True if the driver says that only a reboot will recover it.
    needs_reboot: bool | None = None
    # Xids that mean a hardware fault, since the sidecar started. Time does not clear them.
    fault_xids: list[int] | None = None
    # Older GPUs retire that memory.
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    # Memory that the driver keeps for itself.
    memory_reserved: int | None = None
    # True if it reports no memory of its own, as when it shares the host's.
    unified_memory: bool | None = None
    # The clock of its compute units in MHz.
    clock: int | None = None
    clock_max: int | None = None  # The highest value of that clock in MHz.


class Probe(msgspec.Struct, kw_only=True):
    """What torch measured on one device. Bandwidths are in bytes a second."""

    # A UUID, or "cpu".
    device: str
    name: str | None = None  # The device's name.
    dtype: str | None = None  # The data type of the matrices.
    matmul_tflops: float | None = None  # The speed of a matrix product in TFLOP/s.
    memory_bandwidth: float | None = None  # The bandwidth of the device's memory.
    host_to_device_bandwidth: float | None = None  # The bandwidth of a copy from the host.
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


def has_unusable_gpu(gpus: list[Gpu] | None) -> bool:
    """Whether one of the engine's own GPUs is lost, or waits for a reset or a reboot."""
    return any(gpu.lost or gpu.needs_reset or gpu.needs_reboot for gpu in own_gpus(gpus))


def title_of(gpu: Gpu) -> str:
    name = gpu.uuid or gpu.id
    return "A GPU" if name is None else name if name.startswith("GPU") else f"GPU {name}"


def gpu_fault(gpu: Gpu) -> Problem | None:
    """Return the GPU's most serious hardware fault. Errors that programs cause do not count."""
    title = title_of(gpu)
    if gpu.lost:
        return Problem("lost", f"{title} has fallen off the bus.", REBOOT)
    if gpu.remap_failed:
        text = f"{title} has faulty memory that could not be remapped."
        return Problem("remap_failed", text, "Take the GPU out of service and replace it.")
    if gpu.needs_reboot:
        return Problem("needs_reboot", f"{title} cannot recover without a reboot.", REBOOT)
    if gpu.needs_reset:
        return Problem("needs_reset", f"{title} cannot be used until it is reset.", RESET)
    for error in gpu.errors:
        if error.is_fault:
            return Problem("error", f"{title} reported {error.code}: {error.meaning}.", error.hint)
    if gpu.remap_pending:
        text = f"{title} has faulty memory that will be remapped at its next reset."
        return Problem("remap_pending", text, RESET)
    return None


def throttled_for(gpu: Gpu) -> list[str]:
    """Return its reasons for throttling, without a limit on a clock that is not low."""
    is_busy = (gpu.utilization or 0) >= _BUSY
    is_clock_low = is_busy and _is_lowered(gpu.clock, gpu.clock_max)
    reasons = gpu.throttle_reasons or ()
    return [reason for reason in reasons if is_clock_low or reason not in _OF_THE_CLOCK]


def gpu_slowdown(gpu: Gpu) -> str | None:
    """Return why the GPU is slower than a healthy one, in words that can follow "slowed by"."""
    reasons = throttled_for(gpu)
    reason = next((name for name in SLOWDOWNS if name in reasons), None)
    if reason == "thermal" and gpu.temperature:
        return f"{SLOWDOWNS[reason]} ({gpu.temperature:.0f} °C)"
    if reason and reason not in _OF_THE_CLOCK:
        return SLOWDOWNS[reason]
    # A healthy GPU reaches its default power limit under load, so that does not count.
    limit, default = gpu.power_limit, gpu.power_limit_default
    if "power_cap" in reasons and _is_lowered(limit, default):
        return f"a power limit of {limit:.0f} W (the default is {default:.0f} W)"
    return reason and f"{SLOWDOWNS[reason]} of {gpu.clock} MHz (the maximum is {gpu.clock_max} MHz)"


def _is_lowered(figure: float | None, usual: float | None) -> bool:
    return bool(figure and usual and figure < _LOWERED * usual)
