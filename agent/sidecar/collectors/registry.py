"""The list of the collectors that each fill one field of the status."""

from collections.abc import Callable
from typing import Any

from agent.schema.hang import Hang
from agent.schema.hardware import Gpu, ProcessTree
from agent.sidecar.collectors.collector import Collector, Focus, Runner
from agent.sidecar.collectors.engine_url import EngineUrlCollector
from agent.sidecar.collectors.hang import HangCollector
from agent.sidecar.collectors.hardware import GpuCollector, HostCollector, ProcessCollector
from agent.sidecar.settings import Settings

COLLECTORS: tuple[type[Collector[Any]], ...] = (
    HostCollector,
    ProcessCollector,
    GpuCollector,
    HangCollector,
    EngineUrlCollector,
)


class Collectors:
    def __init__(self, settings: Settings, wake: Callable[[], None]) -> None:
        self.runners = {kind.name: Runner(kind(settings), wake) for kind in COLLECTORS}
        self._focus = Focus()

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
    def hang(self) -> Hang | None:
        return self.runners[HangCollector.name].latest

    @property
    def is_pending(self) -> bool:
        return any(runner.is_pending for runner in self.runners.values())

    def aim(self, focus: Focus) -> None:
        """Set what to measure. The process and the address stay until others are known."""
        before = self._focus
        focus = focus._replace(process=focus.process or before.process, url=focus.url or before.url)
        if focus == before:
            return
        self._focus = focus
        is_over = before.is_under_test and focus == before._replace(is_under_test=False)
        for runner in self.runners.values():
            runner.focus = focus
            if focus.process != before.process:
                runner.refresh()
            elif not is_over:
                runner.hurry()

    def refresh(self) -> None:
        for runner in self.runners.values():
            runner.refresh()

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()
