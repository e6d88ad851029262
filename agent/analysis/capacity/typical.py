"""Finds the costs from a few measured times, with what is typical of engines to fill the gaps.

A handful of results cannot tell eight costs apart. But the costs stand in similar ratios on most
GPUs, since they come from the same weights, bandwidth and arithmetic. The fit works on the
logarithms of the costs, so that a measurement can move a ratio far from its typical value.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from agent.analysis.capacity.regression import Matrix, Measurement, inverse_root, rounded
from agent.schema.capacity import Costs, Terms, dot

_NAMES = Costs.__struct_fields__


class _Ratio(NamedTuple):
    cost: str
    to: str
    median: float
    # The standard deviation of the ratio's logarithm.
    deviation: float


# Rounded from fits to the deployments that benchmarks/published.py does not hold out.
_RATIOS = (
    _Ratio("delay", "step", 2.0, 1.0),
    _Ratio("request", "step", 0.3, 1.0),
    _Ratio("prefill_token", "step", 3.5e-3, 0.8),
    _Ratio("attention", "prefill_token", 3e-5, 0.6),
    _Ratio("sequence", "prefill_token", 1.2, 0.6),
    _Ratio("cached_token", "step", 3e-6, 1.0),
    _Ratio("cached_token", "prefill_token", 8e-4, 1.0),
    _Ratio("experts", "step", 0.04, 1.1),
)
_MAX_ROUNDS = 30
# Outliers are weighed down only once the fit is near, as by a t distribution of this degree.
_PLAIN_ROUNDS = 6
_DEGREES_OF_FREEDOM = 12
# In the logarithm of a cost.
_LONGEST_MOVE = 0.7
_SETTLED = 0.02


class Timing(NamedTuple):
    terms: Terms
    seconds: float
    # Relative errors: its own, and one that it shares with all timings of the same group.
    error: float
    group: Hashable
    shared_error: float


class _Row(NamedTuple):
    """One equation for the move of the costs' logarithms."""

    slopes: Sequence[float]
    residual: float
    weight: float


def fit_typical(timings: Sequence[Timing], known: Sequence[Measurement]) -> tuple[Costs, Matrix]:
    """The costs and their uncertainty. `known` are further beliefs about the costs."""
    costs = _first_guess(timings)
    for number in range(_MAX_ROUNDS):
        rows = [
            *_timing_rows(timings, costs, is_robust=number >= _PLAIN_ROUNDS),
            *(_ratio_row(ratio, costs) for ratio in _RATIOS),
            *(_belief_row(belief, costs) for belief in known),
        ]
        moves, root = _solve(rows)
        longest = max(map(abs, moves))
        # Shorter moves in the later rounds keep it from swinging between two answers.
        share = min(1.0, _LONGEST_MOVE / max(longest, 1e-9), 2 * _PLAIN_ROUNDS / (number + 1))
        costs = [cost * math.exp(share * move) for cost, move in zip(costs, moves, strict=True)]
        if number > _PLAIN_ROUNDS and longest < _SETTLED:
            break
    uncertainty = [[rounded(x * cost) for x, cost in zip(row, costs, strict=True)] for row in root]
    return Costs(*map(rounded, costs)), uncertainty


def _first_guess(timings: Sequence[Timing]) -> list[float]:
    """The typical ratios, at the speed of these timings."""
    by_name = {"step": 1.0}
    for ratio in _RATIOS:
        by_name[ratio.cost] = ratio.median * by_name[ratio.to]
    costs = [by_name[name] for name in _NAMES]
    logs = [math.log(timing.seconds / dot(costs, timing.terms)) for timing in timings]
    return [cost * math.exp(sum(logs) / len(logs)) for cost in costs]


def _timing_rows(timings: Sequence[Timing], costs: list[float], *, is_robust: bool) -> list[_Row]:
    groups: dict[tuple[Hashable, float], list[_Row]] = defaultdict(list)
    for terms, seconds, error, group, shared_error in timings:
        expected = dot(costs, terms)
        slopes = [cost * term / expected for cost, term in zip(costs, terms, strict=True)]
        groups[group, shared_error].append(_Row(slopes, math.log(seconds / expected), error**-2))
    rows = []
    for (_, shared_error), members in groups.items():
        kept = _without_outliers(members, shared_error) if is_robust else members
        rows += [*kept, _shared_part(kept, shared_error)]
    return rows


def _without_outliers(rows: list[_Row], shared_error: float) -> list[_Row]:
    """The rows, with less weight for those that are far from the others of their group."""
    shared = _shared_part(rows, shared_error)
    offset = -shared.weight * shared.residual

    def trust(row: _Row) -> float:
        misfit = row.weight * (row.residual - offset) ** 2
        return (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + misfit)

    return [row._replace(weight=row.weight * trust(row)) for row in rows]


def _shared_part(rows: list[_Row], shared_error: float) -> _Row:
    """A row of negative weight, which takes back what a common error of the rows could explain."""
    weights = [row.weight for row in rows]
    slopes = [dot(weights, column) for column in zip(*(row.slopes for row in rows), strict=True)]
    residual = dot(weights, [row.residual for row in rows])
    return _Row(slopes, residual, -1 / (sum(weights) + shared_error**-2))


def _ratio_row(ratio: _Ratio, costs: list[float]) -> _Row:
    slopes = [(name == ratio.cost) - (name == ratio.to) for name in _NAMES]
    present = dot(slopes, [math.log(cost) for cost in costs])
    return _Row(slopes, math.log(ratio.median) - present, ratio.deviation**-2)


def _belief_row(belief: Measurement, costs: list[float]) -> _Row:
    slopes = [cost * term for cost, term in zip(costs, belief.terms, strict=True)]
    return _Row(slopes, belief.seconds - sum(slopes), belief.error**-2)


def _solve(rows: list[_Row]) -> tuple[list[float], Matrix]:
    """The best move, and the rows of its uncertainty."""
    columns = list(zip(*(row.slopes for row in rows), strict=True))
    weighted = [[x * row.weight for x, row in zip(each, rows, strict=True)] for each in columns]
    root = inverse_root([[dot(one, other) for other in columns] for one in weighted])
    right = [dot(column, [row.residual for row in rows]) for column in weighted]
    half = [dot(row, right) for row in root]
    return [dot(column, half) for column in zip(*root, strict=True)], root
