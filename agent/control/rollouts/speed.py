"""Compares how long the two groups take over the same requests at the same load.

A worker's traffic varies from block to block, which shows how its time depends on the lengths and
on the number of other requests. That part is taken out of the difference between the groups. The
further apart their conditions are, the less those slopes are trusted, until all that is left is
what holds for any engine: more work takes no less time, and at most proportionally more.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent.analysis.capacity.regression import inverse_root
from agent.control.rollouts.blocks import Block, Half, Part
from agent.control.rollouts.imbalance import Imbalance
from agent.control.rollouts.sequences import Range, mean_range
from agent.schema.capacity import dot
from agent.schema.slices import Slice

Figure = Callable[[Slice], float | None]
# The conditions are logarithms of the batch, the prompt, the reply and the uncached share.
_BATCH, _PROMPT, _REPLY, _UNCACHED = range(4)
# The steepest that the logarithm of a time can rise with each. Attention makes a prompt's steeper.
_STEEPEST = (1.2, 1.5, 1.2, 1.0)
# The least noise that a block's time is taken to have, so that no slope is ever taken as exact.
_NOISE = 0.1
_ERRORS = 3.0
# Noise in a condition flattens its slope, and true slopes rise with the load and the lengths.
_FLATTER = 0.7
_STEEPER = 1.5
# In standard deviations of a worker's own conditions: where trust in a slope falls, and ends.
_TRUSTED_LENGTHS = (3.0, 7.0)
# The batch's slope is flattened most, since its measure lags, and it steepens near saturation.
_TRUSTED_LOADS = (1.5, 4.0)
# How many times as fast as the work the batch may grow.
_BATCH_GROWTH = 3.0
# Beyond this, a block's further requests add little, since they share its moments of load.
_FULL_WEIGHT = 20
_LEAST_UNCACHED = 0.02


class _Point(NamedTuple):
    """One worker in one block."""

    weight: float
    time: float
    conditions: tuple[float, ...]
    # The variance that the batch would have if requests arrived at random.
    chance: float


class _Slope(NamedTuple):
    value: float
    error: float
    # The standard deviation of the condition within a worker.
    spread: float


def compare_times(
    blocks: Sequence[Block], figure: Figure, imbalance: Imbalance, risk: float
) -> Range | None:
    """Return the logarithm of the candidate's time over the baseline's, if it has a range yet."""
    by_worker: dict[str, list[_Point]] = defaultdict(list)
    differences = []
    for block in blocks:
        old, new = _points(block.baseline, figure), _points(block.candidate, figure)
        if old and new:
            for worker, point in (old | new).items():
                by_worker[worker].append(point)
            means = zip(_mean(list(old.values())), _mean(list(new.values())), strict=True)
            differences.append([after - before for before, after in means])
    if not differences:
        return None
    slopes = _fit(list(by_worker.values()))
    values = [slope.value for slope in slopes]
    residuals = [time - dot(values, conditions) for time, *conditions in differences]
    if (chance := mean_range(residuals, risk)) is None:
        return None
    seen, *gaps = map(statistics.fmean, zip(*differences, strict=True))
    is_random = _arrives_at_random(slopes[_BATCH], list(by_worker.values()))
    explained = [
        _by_load(slopes[_BATCH], gaps[_BATCH], imbalance, is_random=is_random),
        _by_length(slopes[_PROMPT], gaps[_PROMPT], _STEEPEST[_PROMPT]),
        _by_length(slopes[_REPLY], gaps[_REPLY], _STEEPEST[_REPLY]),
        _by_cache(slopes[_UNCACHED], gaps[_UNCACHED]),
    ]
    least, likely, most = map(sum, zip(*explained, strict=True))
    radius = chance.high - chance.value
    return Range(seen - most - radius, seen - likely, seen - least + radius)


def _points(half: Half, figure: Figure) -> dict[str, _Point]:
    points = ((worker, _point(part, figure)) for worker, part in half.workers.items())
    return {worker: point for worker, point in points if point}


def _point(part: Part, figure: Figure) -> _Point | None:
    time, prompt = part.mean(figure), part.mean(lambda one: one.prompt_tokens)
    if not (time and prompt):
        return None
    others, timed = part.others, part.timed
    conditions = (
        1 + others,
        prompt,
        part.mean(lambda one: one.output_tokens) or 1,  # an embedding has no reply
        max(_LEAST_UNCACHED, 1 - (part.mean(lambda one: one.cache_hit_ratio) or 0)),
    )
    chance = (others / (1 + others)) ** 2 / timed
    return _Point(timed, math.log(time), tuple(map(math.log, conditions)), chance)


def _mean(points: Sequence[_Point]) -> list[float]:
    """Return the mean time, and then the mean of each condition."""
    weights = [point.weight for point in points]
    columns = zip(*((point.time, *point.conditions) for point in points), strict=True)
    return [dot(column, weights) / sum(weights) for column in columns]


def _fit(workers: Sequence[Sequence[_Point]]) -> list[_Slope]:
    """Return the slopes that the workers share. Each has a level of its own."""
    rows = []
    for points in workers:
        means = _mean(points)
        for point in points:
            scale = math.sqrt(min(1.0, point.weight / _FULL_WEIGHT))
            own = zip((point.time, *point.conditions), means, strict=True)
            rows.append([scale * (value - mean) for value, mean in own])
    weight = sum(min(1.0, point.weight / _FULL_WEIGHT) for points in workers for point in points)
    times, *columns = zip(*rows, strict=True)
    matrix = [[dot(one, other) / _NOISE**2 for other in columns] for one in columns]
    right = [dot(column, times) / _NOISE**2 for column in columns]
    # Until the data says more, a slope may be anywhere between none and the steepest.
    for index, steepest in enumerate(_STEEPEST):
        matrix[index][index] += (2 / steepest) ** 2
        right[index] += 2 / steepest
    root = inverse_root(matrix)
    half = [dot(row, right) for row in root]
    values = [dot(column, half) for column in zip(*root, strict=True)]
    squares = math.fsum((time - dot(values, rest)) ** 2 for time, *rest in rows)
    noise = max(1.0, math.sqrt(squares / max(1, len(rows) - len(workers))) / _NOISE)
    return [
        _Slope(
            value=min(max(0.0, values[index]), _STEEPEST[index]),
            error=noise * math.hypot(*(row[index] for row in root)),
            spread=math.sqrt(dot(column, column) / weight),
        )
        for index, column in enumerate(columns)
    ]


def _arrives_at_random(batch: _Slope, workers: Sequence[Sequence[_Point]]) -> bool:
    """Clients that pace themselves or wait for each reply vary the load too little for a slope."""
    return batch.spread**2 > statistics.fmean(p.chance for points in workers for p in points) / 2


def _by_length(slope: _Slope, gap: float, steepest: float) -> Range:
    """Return the part of the difference in time that a gap in one condition explains."""
    return _blend(slope, gap, steepest * gap, _doubt(slope, gap, *_TRUSTED_LENGTHS))


def _by_cache(slope: _Slope, gap: float) -> Range:
    """Fewer cache hits may be the router's doing, or the candidate's own."""
    low, likely, high = _by_length(slope, gap, _STEEPEST[_UNCACHED])
    return Range(min(0.0, low), likely, max(0.0, high))


def _by_load(slope: _Slope, gap: float, imbalance: Imbalance, *, is_random: bool) -> Range:
    """A slower worker has a larger batch from the same traffic, and that is no excuse."""
    if not (imbalance.extra if gap > 0 else imbalance.spared):
        lowest = min(0.0, _BATCH_GROWTH * imbalance.least.size)
        highest = max(0.0, _BATCH_GROWTH * imbalance.most.size)
        by_chance = slope.value * min(max(lowest, gap), highest)
        return Range(by_chance, by_chance, by_chance)
    limit = max(_STEEPEST[_BATCH] * gap, imbalance.batch, key=lambda size: size * gap)
    return _blend(slope, gap, limit, _doubt(slope, gap, *_TRUSTED_LOADS) if is_random else 1.0)


def _doubt(slope: _Slope, gap: float, near: float, far: float) -> float:
    """Return 0 if the groups' conditions overlap, and up to 1 as they move apart."""
    distance = abs(gap) / slope.spread if slope.spread else math.inf
    return min(max(0.0, (distance - near) / (far - near)), 1.0)


def _blend(slope: _Slope, gap: float, limit: float, doubt: float) -> Range:
    """`limit` is the most that the gap can explain in any engine. It has the gap's sign."""
    size, most = abs(gap), abs(limit)
    least = size * max(0.0, _FLATTER * slope.value - _ERRORS * slope.error)
    fitted_most = min(most, size * (_STEEPER * slope.value + _ERRORS * slope.error))
    ends = ((1 - doubt) * least, fitted_most + doubt * (most - fitted_most))
    low, high = sorted(math.copysign(end, gap) for end in ends)
    return Range(low, min(max(low, slope.value * gap), high), high)
