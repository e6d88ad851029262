"""Which ranks are behind in a start whose stages each rank begins and ends."""

from collections.abc import Iterable

import msgspec


class Ranks(msgspec.Struct):
    # Twice the stage's number, and one more once the rank has ended it.
    steps: dict[int, int] = {}

    def reach(self, rank: int, stage: int, *, ended: bool) -> None:
        # A draft model takes a rank through the stages again.
        self.steps[rank] = max(self.steps.get(rank, 0), 2 * stage + ended)

    def open_stage(self, expected: Iterable[int]) -> tuple[int, tuple[int, ...]]:
        """The stage, and those who hold it up. If all are at one step, none can be named."""
        last = min(self.steps.values())
        if absent := sorted(set(expected) - set(self.steps)):
            return last // 2, tuple(absent)
        if last == max(self.steps.values()):
            return last // 2, ()
        behind = sorted(rank for rank, step in self.steps.items() if step == last)
        return (last + 1) // 2, tuple(behind)
