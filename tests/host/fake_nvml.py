"""A fake of NVML's calls that follows the failures described in its header.

Handles are C pointers, every call on a failed GPU raises that GPU's error, and an empty event
queue times out. There are two GPUs, of which the second reports little but its name.
"""

import ctypes
from types import SimpleNamespace

import pynvml

UUIDS = ("GPU-aa", "GPU-bb")


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


def handle_of(uuid):
    return ctypes.cast(8 * (1 + UUIDS.index(uuid)), pynvml.c_nvmlDevice_t)


class FakeNvml:
    def __init__(self, monkeypatch):
        self.listed, self.errors, self.pids = list(UUIDS), {}, {}
        self.count_error, self.is_old = None, False
        self._events, self._registered = [], set()
        # What the first GPU answers.
        self.values = {
            "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=97),
            "nvmlDeviceGetEnforcedPowerLimit": 250_000,
            "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonGpuIdle
            | pynvml.nvmlClocksThrottleReasonSwPowerCap
            | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
        }
        calls = {name: self._query(name) for name in dir(pynvml) if "nvmlDeviceGet" in name} | {
            "nvmlInit": lambda: None,
            "nvmlEventSetCreate": object,
            "nvmlEventSetWait_v2": self._next_event,
            "nvmlDeviceRegisterEvents": lambda handle, *_: self._registered.add(
                self._first_only(handle)
            ),
            "nvmlDeviceGetCount": self._count,
            "nvmlDeviceGetHandleByIndex": lambda index: self._open(self.listed[index]),
            "nvmlDeviceGetHandleByUUID": self._open,
            "nvmlDeviceGetUUID": self._uuid,
            "nvmlDeviceGetName": lambda handle: self._uuid(handle) and "Example",
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses": lambda handle: [
                SimpleNamespace(pid=pid) for pid in self.pids.get(self._uuid(handle), ())
            ],
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, name, call)

    def raise_xid(self, uuid, xid):
        if uuid in self._registered:
            self._events.append(pynvml.c_nvmlEventData_t(device=handle_of(uuid), eventData=xid))

    def _next_event(self, *_):
        if not self._events:
            raise pynvml.NVMLError(next(iter(self.errors.values()), pynvml.NVML_ERROR_TIMEOUT))
        return self._events.pop(0)

    def _count(self):
        if self.count_error:
            raise pynvml.NVMLError(self.count_error)
        return len(self.listed)

    def _open(self, uuid):
        self._uuid(handle := handle_of(uuid))
        return handle

    def _uuid(self, handle):
        uuid = UUIDS[ctypes.cast(handle, ctypes.c_void_p).value // 8 - 1]
        if uuid in self.errors:
            raise pynvml.NVMLError(self.errors[uuid])
        return uuid

    def _first_only(self, handle):
        if self._uuid(handle) != UUIDS[0]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return UUIDS[0]

    def _query(self, name):
        def query(handle, *_):
            self._first_only(handle)
            if name not in self.values:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return self.values[name]

        return query

    def _memory(self, handle, version=None):
        if version and self.is_old:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        self._first_only(handle)
        if version:
            return pynvml.c_nvmlMemory_v2_t(total=8, reserved=1, free=7, used=0)
        return pynvml.c_nvmlMemory_t(total=8, free=7, used=1)
