"""The CPU, memory and GPUs that an engine's processes use."""

import contextlib
import time

import psutil

from agent.host.gpus.driver import GpuDriver
from agent.schema.hardware import Gpu, ProcessTree

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class EngineUsage:
    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._cpu_seconds: dict[int, float] = {}
        self._read_at: float | None = None
        # Once seen there, always: a worker that restarts must not change the fingerprint.
        self._seen_on: set[str | None] = set()

    def read(self) -> ProcessTree | None:
        """None once the process is gone."""
        try:
            tree = [self.process, *self.process.children(recursive=True)]
        except psutil.Error:
            return None
        now, memory, seconds = time.monotonic(), 0, {}
        states = {}
        for each in tree:
            with contextlib.suppress(psutil.Error), each.oneshot():
                seconds[each.pid] = sum(each.cpu_times()[:2])
                memory += each.memory_info().rss
                states[each.pid] = each.status()
        spent = sum(max(0.0, n - self._cpu_seconds.get(pid, 0)) for pid, n in seconds.items())
        cores = None if self._read_at is None else round(spent / (now - self._read_at), 2)
        self._cpu_seconds = seconds
        self._read_at = now
        return ProcessTree(
            self.process.pid,
            len(tree),
            cores,
            memory or None,
            stopped=[pid for pid, state in states.items() if state in _STOPPED],
            in_disk_wait=[
                pid for pid, state in states.items() if state == psutil.STATUS_DISK_SLEEP
            ],
        )

    def mark_used(self, gpus: list[Gpu], driver: GpuDriver) -> None:
        """Marks the GPUs visible to the engine, or those it runs on if the driver shows any."""
        visible = None
        with contextlib.suppress(psutil.Error):  # another user's environment is hidden
            visible = driver.visible_to(self.process.environ(), gpus, self.process.pid)
        for gpu in gpus:
            if driver.pids_on(gpu, self._cpu_seconds):
                self._seen_on.add(gpu.id)
        for gpu in gpus:
            if gpu.lost and gpu.uuid is None:
                gpu.used = None  # it may be one that the engine names by UUID
            elif self._seen_on:
                gpu.used = gpu.id in self._seen_on
            elif visible is not None:
                gpu.used = any(gpu is each for each in visible)
