"""NVIDIA devices, from NVML, which opens no GPU context and takes no GPU memory."""

from collections.abc import Callable
from typing import TypeVar

import pynvml

from agent.core.status import Gpu

_Value = TypeVar("_Value")


def list_gpus() -> list[Gpu] | None:
    """None without a working driver: a container may be kept from GPUs that are there."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return None
    finally:
        _or_none(pynvml.nvmlShutdown)


def _describe(index: int) -> Gpu:
    device = _or_none(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
    if device is None:
        return Gpu()  # it has fallen off the bus
    return Gpu(
        uuid=_or_none(lambda: pynvml.nvmlDeviceGetUUID(device)),
        name=_or_none(lambda: pynvml.nvmlDeviceGetName(device)),
        memory_total=_or_none(lambda: pynvml.nvmlDeviceGetMemoryInfo(device).total),
        power_limit=_or_none(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1000),
    )


def _or_none(query: Callable[[], _Value]) -> _Value | None:
    try:
        return query()
    except pynvml.NVMLError:
        return None
