"""Asks the engine's health route, on a thread of its own."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from agent.core.network import is_loopback
from agent.engines.client import EngineClient, EngineError
from agent.engines.dialect import Description
from agent.hardware.host import has_ended, listener_on

# vLLM logs a line for each probe, so a healthy engine is asked less often than its process is.
_HEALTHY_INTERVAL, _FAILING_INTERVAL, _PROCESS_INTERVAL = 2.0, 0.5, 0.25
_DESCRIBE_RETRY = 10.0
# TGI logs its ready line just before it binds the port.
_FAILURES_THAT_COUNT = 2


class Target(NamedTuple):
    url: str
    backend: str
    # A finding about an earlier start, or from before the engine was ready, says nothing now.
    start: int
    is_ready: bool


class Finding(NamedTuple):
    target: Target
    problem: str | None = None
    # The process that listened on the port has ended, and no other answers.
    process_ended: bool = False
    description: Description | None = None
    why_undescribed: str | None = None


class Prober:
    """`finding` is written by the thread and only read by others."""

    def __init__(self, api_key: str | None, wake: Callable[[], None]) -> None:
        self.finding: Finding | None = None
        self._api_key, self._wake = api_key, wake
        self._target: Target | None = None
        self._retargeted = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def aim(self, target: Target | None) -> None:
        if target != self._target:
            self._target = target
            self._retargeted.set()

    def _run(self) -> None:
        while self._retargeted.wait():
            self._retargeted.clear()
            if (target := self._target) is not None:
                self._watch(target)

    def _watch(self, target: Target) -> None:
        client = EngineClient(target.url, self._api_key)
        healthy = Finding(target)
        process: psutil.Process | None = None
        failures, describe_at, look_for_process = 0, 0.0, True
        while not self._retargeted.is_set():
            try:
                client.check_health(target.backend)
            except EngineError as error:
                failures += 1
                ended = process is not None and has_ended(process)
                if ended or failures >= _FAILURES_THAT_COUNT:
                    self._publish(healthy._replace(problem=str(error), process_ended=ended))
                self._retargeted.wait(_FAILING_INTERVAL)
                continue
            if look_for_process or failures or (process and has_ended(process)):
                process, look_for_process = _engine_process(target.url), False
            failures = 0
            if healthy.description is None and time.monotonic() >= describe_at:
                healthy, describe_at = (
                    _described(client, target),
                    time.monotonic() + _DESCRIBE_RETRY,
                )
            self._publish(healthy)
            self._pause(process)

    def _pause(self, process: psutil.Process | None) -> None:
        for _ in range(round(_HEALTHY_INTERVAL / _PROCESS_INTERVAL)):
            if self._retargeted.wait(_PROCESS_INTERVAL) or (process and has_ended(process)):
                return

    def _publish(self, finding: Finding) -> None:
        if finding != self.finding:
            self.finding = finding
            self._wake()


def _described(client: EngineClient, target: Target) -> Finding:
    try:
        return Finding(target, description=client.describe(target.backend))
    except EngineError as error:
        return Finding(target, why_undescribed=str(error))


def _engine_process(url: str) -> psutil.Process | None:
    parts = urlsplit(url)
    return listener_on(parts.port) if parts.port and is_loopback(parts.hostname or "") else None
