"""Ranges and tests that stay valid however often they are read while the data grows.

Each rests on a martingale. By Ville's inequality, the chance that it ever reaches 1 / risk is at
most `risk`.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The shares of its wealth that a bet stakes on each round, and the weight of each such strategy.
_STAKES = {0.99: 0.7, 0.7: 0.15, 0.4: 0.1, 0.15: 0.05}
# A short burst of failures must not decide, however small a share of the traffic its side has.
_LARGEST_GAIN = 4.0
# The beta distribution that a share is mixed over. It favours the small shares of failures.
_PRIOR = (0.5, 10.0)
_MAX_CORRELATION = 0.95
_HALVINGS = 40


class Range(NamedTuple):
    low: float
    value: float
    high: float


def mean_range(values: Sequence[float], risk: float) -> Range | None:
    """Return the range of a series' mean, or None while the series is too short for any.

    It is the sequential t-test with a normal mixture, widened for values that follow one another.
    """
    count = len(values)
    if count < 3:
        return None
    # Half of the mixture is on each side, so each end is wrong with a chance of about `risk`.
    level = ((2 * risk) ** 2 / (count + 1)) ** (1 / count)
    if level * (count + 1) <= 1:
        return None
    mean = statistics.fmean(values)
    deviations = [value - mean for value in values]
    squares = math.fsum(deviation**2 for deviation in deviations)
    widening = (count + 1) * (1 - level) / (level * (count + 1) - 1)
    radius = math.sqrt(squares / count * widening * _dependence(deviations, squares))
    return Range(mean - radius, mean, mean + radius)


def _dependence(deviations: Sequence[float], squares: float) -> float:
    """Return how many times as variable the mean is as that of independent values."""
    if not squares:
        return 1.0
    products = math.fsum(a * b for a, b in itertools.pairwise(deviations))
    correlation = products / squares
    # A short series understates it by about this much.
    correlation += (1 + 3 * correlation) / len(deviations)
    correlation = min(max(0.0, correlation), _MAX_CORRELATION)
    return (1 + correlation) / (1 - correlation)


def share_range(hits: float, total: float, risk: float) -> Range:
    """Return the range of the chance of a hit, by the beta-binomial mixture."""
    misses = total - hits
    mixture = _log_beta(hits + _PRIOR[0], misses + _PRIOR[1]) - _log_beta(*_PRIOR)

    def edge(inside: float, outside: float) -> float:
        for _ in range(_HALVINGS):
            share = min(max((inside + outside) / 2, 1e-15), 1 - 1e-15)
            likelihood = hits * math.log(share) + misses * math.log1p(-share)
            if mixture - likelihood < -math.log(risk):
                inside = share
            else:
                outside = share
        return outside

    seen = hits / total
    return Range(edge(seen, 0.0), seen, edge(seen, 1.0))


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def log_evidence(rounds: Iterable[tuple[float, float]]) -> float:
    """Return the logarithm of the wealth from betting that shares exceed what they should be.

    A round is a share that was seen, and the most that it is on average if nothing is wrong.
    """
    gains = [min(seen / expected, _LARGEST_GAIN) for seen, expected in rounds]
    logs = [
        math.log(weight) + math.fsum(math.log(1 - stake + stake * gain) for gain in gains)
        for stake, weight in _STAKES.items()
    ]
    most = max(logs)
    return most + math.log(math.fsum(math.exp(log - most) for log in logs))
