"""How the work that the candidate's workers were given differs from the baseline's."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from agent.control.rollouts.blocks import Block, Half, Part, totals
from agent.schema.slices import Slice

# A difference within so many standard errors, or below this size, may be chance.
_ERRORS = 2.5
_SMALLEST = 0.03
# The quantile of the slices' batches that stands for the most that a worker runs at once.
_PEAK = 0.95
# As logarithms: a peak that is clearly lower, and lengths that may fill the KV cache sooner.
_LOWER_PEAK = -0.2
_LONGER = 0.1


class Shift(NamedTuple):
    """The logarithm of the candidate's figure over the baseline's."""

    size: float = 0.0
    error: float = 0.0

    def plus(self, other: "Shift") -> "Shift":
        return Shift(self.size + other.size, math.hypot(self.error, other.error))

    @property
    def is_real(self) -> bool:
        return abs(self.size) > max(_SMALLEST, _ERRORS * self.error)


class Imbalance(NamedTuple):
    rate: Shift
    prompts: Shift
    replies: Shift
    # Of the usual and the largest number of requests that ran at once. They are 0 if unknown.
    batch: float
    peak: float

    @property
    def _shifts(self) -> tuple[Shift, Shift, Shift]:
        return self.rate, self.prompts, self.replies

    @property
    def most(self) -> Shift:
        """The most by which the work may be larger, whatever share of it prompts make."""
        return self.rate.plus(max(self.prompts, self.replies))

    @property
    def least(self) -> Shift:
        return self.rate.plus(min(self.prompts, self.replies))

    @property
    def extra(self) -> float:
        """How much more work the candidate may have had, as a logarithm. Chance does not count."""
        has_cause = any(shift.size > 0 and shift.is_real for shift in self._shifts)
        return max(0.0, self.most.size) if has_cause or self.most.is_real else 0.0

    @property
    def spared(self) -> float:
        """How much less work it may have had."""
        return self.reversed().extra

    @property
    def has_less_room(self) -> bool:
        """Whether the candidate runs fewer requests at once, and not because they are longer."""
        lengths = (self.prompts, self.replies)
        is_longer = any(shift.is_real and shift.size > _LONGER for shift in lengths)
        return self.peak < _LOWER_PEAK and not is_longer

    def reversed(self) -> "Imbalance":
        rate, prompts, replies = (Shift(-size, error) for size, error in self._shifts)
        return Imbalance(rate, prompts, replies, -self.batch, -self.peak)

    @property
    def description(self) -> str | None:
        """Such as "2.1 times the baseline's requests for each worker"."""
        named = {
            "requests for each worker": self.rate,
            "length of prompts": self.prompts,
            "length of replies": self.replies,
        }
        parts = [
            f"{math.exp(shift.size):.2g} times the baseline's {name}"
            for name, shift in named.items()
            if shift.is_real and abs(shift.size) > 2 * _SMALLEST
        ]
        return " and ".join(parts) or None


def imbalance_of(counted: Sequence[Block], timed: Sequence[Block]) -> Imbalance:
    def lengths(figure: Callable[[Slice], float | None]) -> Shift:
        return _shift(
            (b.baseline.whole.mean(figure), b.candidate.whole.mean(figure)) for b in timed
        )

    baseline, candidate = totals(timed)
    old = _arrivals([block.baseline for block in counted])
    new = _arrivals([block.candidate for block in counted])
    return Imbalance(
        rate=_shift(zip(old, new, strict=True)),
        prompts=lengths(lambda one: one.prompt_tokens),
        replies=lengths(lambda one: one.output_tokens),
        batch=_log_ratio(*(part.mean(lambda one: one.batch) for part in (baseline, candidate))),
        peak=_log_ratio(_peak(baseline), _peak(candidate)),
    )


def _log_ratio(baseline: float | None, candidate: float | None) -> float:
    return math.log(candidate) - math.log(baseline) if baseline and candidate else 0.0


def _peak(part: Part) -> float | None:
    batches = sorted(one.batch for one in part.slices if one.batch)
    return batches[int(_PEAK * len(batches))] if batches else None


def _arrivals(halves: Sequence[Half]) -> list[float]:
    """Return the arrivals at one worker in each block. Busier workers weigh more."""
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    for index, half in enumerate(halves):
        for worker, part in half.workers.items():
            counts[worker][index] = part.total(lambda one: one.arrivals)
    sums, weights = [0.0] * len(halves), [0.0] * len(halves)
    for own in counts.values():
        # A worker belongs to its group from its first traffic to its last.
        present = range(min(own), max(own) + 1)
        weight = sum(own.values()) / len(present)
        for index in present:
            sums[index] += weight * own.get(index, 0)
            weights[index] += weight
    return [total / weight if weight else 0.0 for total, weight in zip(sums, weights, strict=True)]


def _shift(figures: Iterable[tuple[float | None, float | None]]) -> Shift:
    pairs = [(old, new) for old, new in figures if old is not None and new is not None]
    if len(pairs) < 2:
        return Shift()
    baseline, candidate = map(statistics.fmean, zip(*pairs, strict=True))
    if not (baseline and candidate):
        return Shift()
    squares = math.fsum((new / candidate - old / baseline) ** 2 for old, new in pairs)
    error = math.sqrt(squares / (len(pairs) - 1) / len(pairs))
    return Shift(math.log(candidate / baseline), error)
