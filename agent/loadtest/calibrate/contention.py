"""Whether other programs on the engine's host took CPU time from it during a calibration."""

import contextlib
import time

import psutil

from agent.host.cpu_wait import CpuWait

# An engine also waits for its own threads and for the load generator, which is no fault.
_MIN_OTHERS_CORES = 0.3
_MIN_WAIT = 0.2
_MAX_WAIT = 0.95


class Contention:
    """Measures from when it is made."""

    def __init__(self, engine: psutil.Process | None) -> None:
        self._engine = engine
        self._wait = CpuWait()
        self._wait.read(engine)
        self._began = time.monotonic()
        self._own = time.process_time()
        self._others = self._others_seconds()

    def cpu_wait(self) -> float | None:
        """The share of the time that the engine waited for a CPU, if other programs caused it."""
        runnable = self._wait.read(self._engine)
        ran = runnable.count - runnable.sum
        waited = max(0.0, runnable.sum - (time.process_time() - self._own))
        wait = waited / (ran + waited) if waited else 0.0
        seconds = time.monotonic() - self._began
        others = self._others_seconds() - self._others
        # An engine that mostly sleeps loses little, however long each of its rare waits is.
        if min(wait, waited / seconds) < _MIN_WAIT or others < _MIN_OTHERS_CORES * seconds:
            return None
        return round(min(wait, _MAX_WAIT), 3)

    def _others_seconds(self) -> float:
        host = psutil.cpu_times()
        seconds = host.user + host.nice + host.system - time.process_time()
        with contextlib.suppress(psutil.Error):
            tree = [self._engine, *self._engine.children(recursive=True)] if self._engine else []
            for process in tree:
                used = process.cpu_times()
                seconds -= used.user + used.system
        return float(seconds)
