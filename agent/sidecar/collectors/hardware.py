"""The collectors of the host, the engine's processes and the GPUs."""

import math

from agent.host.engine_usage import EngineUsage
from agent.host.gpus.driver import GpuDriver
from agent.host.gpus.vendors import open_driver
from agent.host.machine import read_host
from agent.schema.hardware import Gpu, Host, ProcessTree
from agent.sidecar.collectors.collector import Collector, Focus

# A GPU's error should be known by the time that the crash which it causes is reported.
_EVENT_INTERVAL = 0.5


class HostCollector(Collector[Host]):
    name = "host"
    _has_read = False

    def collect(self, focus: Focus) -> Host:
        host = read_host(self.settings.state_dir)
        if not self._has_read:  # psutil compares with this thread's last reading
            host.cpu_usage = None
        self._has_read = True
        return host


class ProcessCollector(Collector[ProcessTree]):
    name = "process"
    _usage: EngineUsage | None = None

    def collect(self, focus: Focus) -> ProcessTree | None:
        self._usage = _usage_of(focus, self._usage)
        return self._usage.read() if self._usage else None


class GpuCollector(Collector[list[Gpu]]):
    name = "gpus"
    _usage: EngineUsage | None = None
    _driver = GpuDriver()

    def collect(self, focus: Focus) -> list[Gpu] | None:
        if self.settings.simulated_gpus:
            return self.settings.simulated_gpus
        if type(self._driver) is GpuDriver:  # a driver may be loaded after the sidecar's start
            self._driver = open_driver()
        gpus = self._driver.read()
        self.news_interval = _EVENT_INTERVAL if self._driver.has_events else math.inf
        self._usage = _usage_of(focus, self._usage)
        if gpus and self._usage:
            self._usage.read()
            self._usage.mark_used(gpus, self._driver)
        return gpus

    def has_news(self) -> bool:
        return self._driver.take_events()


def _usage_of(focus: Focus, usage: EngineUsage | None) -> EngineUsage | None:
    if focus.process is None or (usage and usage.process == focus.process):
        return usage
    return EngineUsage(focus.process)
