"""The stages of one start, on the log's own clock."""

import msgspec

from agent.schema.status import StageTime, Startup
from parsers.events import Stage

_MAX_STAGES = 32


class Timeline(msgspec.Struct):
    startup: Startup = msgspec.field(default_factory=Startup)
    began: float | None = None
    stage_began: float | None = None

    def enter(self, stage: Stage) -> bool:
        """Whether the start has moved on: a repeated "still waiting" line is no progress."""
        startup = self.startup
        before = (startup.stage, startup.waiting_on, startup.progress)
        if stage.name != startup.stage:
            self.end_stage(stage.time)
            startup.stages.append(StageTime(stage.name))
            del startup.stages[:-_MAX_STAGES]
            self.stage_began = stage.time
        startup.stage = stage.name
        startup.progress = startup.progress if stage.progress is None else stage.progress
        startup.waiting_on = list(stage.waiting_on)
        return before != (startup.stage, startup.waiting_on, startup.progress)

    def end_stage(self, time: float | None) -> None:
        startup = self.startup
        if startup.stage is not None:
            startup.stages[-1].seconds = _elapsed(self.stage_began, time)
        startup.stage, startup.waiting_on, startup.progress = None, [], None

    def reopen(self) -> None:
        """The last stage did not end in a failure after all."""
        if self.startup.stage is None and self.startup.stages:
            self.startup.stage, self.startup.stages[-1].seconds = self.startup.stages[-1].name, None

    def finish(self, time: float | None, *, of_the_start: bool) -> None:
        self.end_stage(time)
        if of_the_start:
            self.startup.seconds = _elapsed(self.began, time)


def _elapsed(start: float | None, end: float | None) -> float | None:
    # Several processes write one log, so neighbouring stamps can be slightly out of order.
    return None if start is None or end is None else round(max(0.0, end - start), 3)
