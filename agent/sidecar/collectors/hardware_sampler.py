"""Samples the hardware on a thread of its own, since NVML can hang on a broken GPU."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import psutil

from agent.host.engine_usage import EngineUsage
from agent.host.gpus.driver import GpuDriver
from agent.host.gpus.vendors import open_driver
from agent.host.machine import HostMeter
from agent.schema.hardware import Gpu, Host, ProcessTree
from agent.sidecar.settings import Settings

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")
# An Xid should be known by the time that the crash which it causes is reported.
_XID_INTERVAL = 0.5
_INTERVAL, _INTERVAL_UNDER_TEST = 20.0, 1.0
_FIRST_SAMPLE_WAIT = 10.0


class Hardware(NamedTuple):
    host: Host | None = None
    gpus: list[Gpu] | None = None
    process: ProcessTree | None = None


class HardwareSampler:
    """`latest` is written by the thread and only read by others."""

    def __init__(self, settings: Settings, wake: Callable[[], None]) -> None:
        self.latest = Hardware()
        self._process: psutil.Process | None = None
        self._is_under_test = self._is_closed = False
        self._aimed_at, self._sampled_at = time.monotonic(), 0.0
        self._changed = threading.Event()
        self._failed: set[str] = set()
        threading.Thread(target=self._run, args=(settings, wake), daemon=True).start()

    @property
    def pending(self) -> bool:
        """The engine's GPUs are part of a fingerprint, so calibration waits for them."""
        is_old = self._sampled_at < self._aimed_at
        return is_old and time.monotonic() < self._aimed_at + _FIRST_SAMPLE_WAIT

    def aim(self, process: psutil.Process | None, *, is_under_test: bool) -> None:
        if process is not None and process != self._process:
            self._process, self._aimed_at = process, time.monotonic()
            self._changed.set()
        if is_under_test and not self._is_under_test:
            self._changed.set()
        self._is_under_test = is_under_test

    def refresh(self) -> None:
        """Asks for a new sample, as after a crash. `pending` is true until it is there."""
        self._aimed_at = time.monotonic()
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    def _run(self, settings: Settings, wake: Callable[[], None]) -> None:
        driver, meter = open_driver(), HostMeter(settings.state_dir)
        usage: EngineUsage | None = None
        has_new_xid = False
        while True:
            self._changed.clear()
            if self._is_closed:
                return
            began, process = time.monotonic(), self._process
            if process is not None and (usage is None or usage.process != process):
                usage = EngineUsage(process)
            gpus = self._attempt("the GPUs", driver.read)
            tree = self._attempt("the engine's processes", usage.read) if usage else None
            if usage and gpus:
                self._attempt("which GPUs are in use", partial(usage.mark_used, gpus, driver))
            host = self._attempt("the host", meter.read)
            was_awaited = self.pending
            self.latest = Hardware(host, settings.simulated_gpus or gpus, tree)
            self._sampled_at = began
            if was_awaited or has_new_xid:
                wake()
            has_new_xid = self._wait(driver)

    def _wait(self, driver: GpuDriver) -> bool:
        """Returns when the next sample is due, or early with True for a new Xid."""
        due = time.monotonic() + (_INTERVAL_UNDER_TEST if self._is_under_test else _INTERVAL)
        while (left := due - time.monotonic()) > 0:
            if self._changed.wait(min(left, _XID_INTERVAL) if driver.has_events else left):
                break
            if self._attempt("the GPUs' errors", driver.take_events):
                return True
        return False

    def _attempt(self, subject: str, read: Callable[[], _Value]) -> _Value | None:
        """One failing measurement must not end the thread or spoil the others."""
        try:
            return read()
        except Exception:
            if subject not in self._failed:
                self._failed.add(subject)
                logger.exception("Could not measure %s. The sidecar will keep trying.", subject)
            return None
