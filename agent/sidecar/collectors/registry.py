"""The list of the collectors that each fill one field of the status."""

from collections.abc import Callable
from typing import Any

import psutil

from agent.schema.hardware import Gpu, ProcessTree
from agent.sidecar.collectors.collector import Collector, Focus, Runner
from agent.sidecar.collectors.hardware import GpuCollector, HostCollector, ProcessCollector
from agent.sidecar.settings import Settings

COLLECTORS: tuple[type[Collector[Any]], ...] = (
    HostCollector,
    ProcessCollector,
    GpuCollector,
)


class Collectors:
    def __init__(self, settings: Settings, wake: Callable[[], None]) -> None:
        self.runners = {kind.name: Runner(kind(settings), wake) for kind in COLLECTORS}

    @property
    def readings(self) -> dict[str, Any]:
        return {name: runner.latest for name, runner in self.runners.items()}

    @property
    def gpus(self) -> list[Gpu] | None:
        return self.runners[GpuCollector.name].latest

    @property
    def process(self) -> ProcessTree | None:
        return self.runners[ProcessCollector.name].latest

    @property
    def is_pending(self) -> bool:
        return any(runner.is_pending for runner in self.runners.values())

    def aim(self, process: psutil.Process | None, *, is_under_test: bool) -> None:
        for runner in self.runners.values():
            before = runner.focus
            runner.focus = Focus(process or before.process, is_under_test)
            if runner.focus.process != before.process:
                runner.refresh()
            elif is_under_test and not before.is_under_test:
                runner.hurry()

    def refresh(self) -> None:
        for runner in self.runners.values():
            runner.refresh()

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()
