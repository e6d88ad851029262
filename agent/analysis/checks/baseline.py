"""What is normal for one worker. It is part of the checkpoint."""

import msgspec

from agent.analysis.traffic.interval import Interval, total
from parsers.events import Setting

# The baseline covers between one and two times so many windows in which there was traffic.
_WINDOWS = 12


class Baseline(msgspec.Struct):
    # The engine's version, flags and capacity while it was measured.
    setup: dict[str, Setting] = {}
    older: Interval = msgspec.field(default_factory=Interval)
    newer: Interval = msgspec.field(default_factory=Interval)

    @property
    def traffic(self) -> Interval:
        return total((self.older, self.newer))

    def add(self, interval: Interval, window: float) -> None:
        if self.newer.seconds >= _WINDOWS * window:
            self.older = self.newer
            self.newer = Interval()
        self.newer = total((self.newer, interval))

    def reset(self, setup: dict[str, Setting]) -> None:
        self.setup = setup
        self.older = Interval()
        self.newer = Interval()
