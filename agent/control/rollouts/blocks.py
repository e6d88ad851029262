"""Cuts two groups' traffic into common blocks of time.

The groups are compared within each block, so whatever befalls both at once cancels out.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.schema.slices import Slice

# Each worker's slices, oldest first.
GroupTraffic = Mapping[str, Sequence[Slice]]
# A group that has had no traffic for this many seconds has nothing to be compared with.
_LONGEST_GAP = 120.0
# In service times. A longer pause says nothing more about how many requests ran together.
_LONGEST_IDLE = 4
# Slices are a little longer or shorter than they are meant to be.
_SLACK = 0.5
_COUNTED_SECONDS = (5.0, 20.0)
_TIMED_SECONDS = (10.0, 60.0)
_MIN_TIMED = 3
# Requests in neighbouring blocks of this many service times have seldom met.
_SERVICE_TIMES = 1.5


class Part:
    """What one worker, or one group, did in some slices."""

    __slots__ = ("idle_seconds", "slices")

    def __init__(self, slices: Iterable[Slice] = ()) -> None:
        self.slices = list(slices)
        self.idle_seconds = 0.0

    @property
    def ended(self) -> int:
        return self.total(_ended)

    @property
    def timed(self) -> int:
        return sum(one.timed for one in self.slices)

    def total(self, count: Callable[[Slice], int]) -> int:
        return sum(map(count, self.slices))

    def mean(self, figure: Callable[[Slice], float | None]) -> float | None:
        """Return the mean over the requests for which the figure is known."""
        count, total = 0, 0.0
        for one in self.slices:
            if (value := figure(one)) is not None:
                count += one.timed
                total += one.timed * value
        # Rounded, so that a nonsensical tiny value cannot overflow a ratio.
        return round(total / count, 9) if count else None

    @property
    def others(self) -> float:
        """How many other requests ran beside each, by Little's law. It is for one worker."""
        seconds = self.idle_seconds + sum(one.seconds for one in self.slices)
        service = self.mean(lambda one: one.service) or 0.0
        return max(0, self.timed - 1) * service / seconds if seconds else 0.0


class Half(NamedTuple):
    """One group's part in a block."""

    whole: Part
    workers: dict[str, Part]


class Block(NamedTuple):
    start: float
    end: float
    baseline: Half
    candidate: Half


class Timeline:
    """Both groups' slices in the order of their ends."""

    def __init__(self, baseline: GroupTraffic, candidate: GroupTraffic) -> None:
        self._entries = [
            (one, side, worker, _idle_before(one, last))
            for side, group in enumerate((baseline, candidate))
            for worker, own in group.items()
            for last, one in zip([None, *own], own, strict=False)
        ]
        self._entries.sort(key=lambda entry: entry[0].end)

    def counted_blocks(self) -> list[Block]:
        """Return short blocks, in each of which a request of each group has ended."""
        return self._cut(_ended, 1, 1.0, _COUNTED_SECONDS)

    def timed_blocks(self) -> list[Block]:
        """Return blocks in each of which both groups have timed a few requests."""
        return self._cut(lambda one: one.timed, _MIN_TIMED, _SERVICE_TIMES, _TIMED_SECONDS)

    def _cut(
        self,
        count: Callable[[Slice], int],
        least: int,
        service_times: float,
        seconds: tuple[float, float],
    ) -> list[Block]:
        shortest, longest = seconds
        blocks: list[Block] = []
        halves, counts, start = _empty_halves(), [0, 0], math.nan
        seen = [-math.inf, -math.inf]
        length = shortest
        for one, side, worker, idle in self._entries:
            is_over = one.end - start >= length - _SLACK
            if is_over and min(counts) >= least:
                blocks.append(Block(start, one.end, *halves))
                # The next block's length must not depend on that block's own values.
                service = halves[0].whole.mean(lambda one: one.service) or 0.0
                length = min(max(shortest, service_times * service), longest)
            if (is_over and min(counts) >= least) or one.end - min(seen) > _LONGEST_GAP:
                halves, counts, start = _empty_halves(), [0, 0], one.end
            seen[side] = one.end
            counts[side] += count(one)
            halves[side].whole.slices.append(one)
            part = halves[side].workers.setdefault(worker, Part())
            part.slices.append(one)
            part.idle_seconds += idle
        return blocks


def _ended(one: Slice) -> int:
    return (one.successes or 0) + one.failed + one.rejected


def _empty_halves() -> tuple[Half, Half]:
    return Half(Part(), {}), Half(Part(), {})


def _idle_before(one: Slice, last: Slice | None) -> float:
    """A worker sends no slice for an interval without traffic."""
    gap = one.end - one.seconds - last.end if last else 0.0
    return min(max(0.0, gap), _LONGEST_IDLE * (one.service or 0))


def totals(blocks: Sequence[Block]) -> tuple[Part, Part]:
    """Return what the baseline and the candidate did in all the blocks."""
    return (
        Part(one for block in blocks for one in block.baseline.whole.slices),
        Part(one for block in blocks for one in block.candidate.whole.slices),
    )
