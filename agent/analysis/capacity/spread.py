"""How much requests differ from their mean lengths, and their arrivals from random ones."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from agent.schema.capacity import Mix, dot

# The standard normal distribution's 95th percentile.
_Z95 = 1.645
# Arrivals are counted in windows of these many seconds, which are like a request's duration.
_WINDOWS = (1.0, 5.0)
# A change of the rate over more windows than this is a trend, and not a burst.
_WINDOWS_IN_A_TREND = 12
_MIN_ARRIVALS = 100


class Spread(NamedTuple):
    """The default is requests of equal lengths that arrive at random."""

    # The standard deviation of each length, divided by its mean.
    input: float = 0.0
    output: float = 0.0
    # The variance of the number of arrivals in a few seconds, divided by its mean.
    burstiness: float = 1.0
    # The covariance of the two lengths, divided by the product of their means.
    covariance: float = 0.0
    # The 95th percentile of each length divided by its mean, where it is known.
    input_p95: float | None = None
    output_p95: float | None = None

    def held_tokens(self, mix: Mix) -> float:
        """What a running request holds in the KV cache. Long replies stay there for longer."""
        prompt = mix.input_tokens * (1 + self.covariance)
        return prompt + mix.output_tokens * (1 + self.output**2) / 2

    def long_request(self, mix: Mix) -> Mix:
        """A request whose prompt and reply each have the 95th percentile's length."""
        prompt = self.input_p95 or _lognormal_p95(self.input)
        reply = self.output_p95 or _lognormal_p95(self.output)
        return Mix(prompt * mix.input_tokens, reply * mix.output_tokens, prompt * mix.cached_tokens)


def spread_of(lengths: Sequence[tuple[float, float]], arrivals: Sequence[float] = ()) -> Spread:
    """`lengths` has each request's prompt and reply, and `arrivals` their sorted times."""
    prompts, replies = (_relative(each) for each in zip(*lengths, strict=True))
    return Spread(
        input=_deviation(prompts),
        output=_deviation(replies),
        burstiness=_burstiness(arrivals),
        covariance=dot(prompts, replies) / len(prompts) - 1,
        input_p95=_p95(prompts),
        output_p95=_p95(replies),
    )


def _relative(lengths: Sequence[float]) -> list[float]:
    mean = statistics.fmean(lengths)
    return [length / mean if mean else 1.0 for length in lengths]


def _deviation(relative: list[float]) -> float:
    return math.sqrt(statistics.fmean((length - 1) ** 2 for length in relative))


def _p95(relative: list[float]) -> float:
    return sorted(relative)[int(0.95 * len(relative))]


def _lognormal_p95(deviation: float) -> float:
    variance = math.log1p(deviation**2)
    return max(1.0, math.exp(_Z95 * math.sqrt(variance) - variance / 2))


def _burstiness(arrivals: Sequence[float]) -> float:
    if len(arrivals) < _MIN_ARRIVALS:
        return 1.0
    return max(1.0, *(_dispersion(arrivals, window) for window in _WINDOWS))


def _dispersion(arrivals: Sequence[float], window: float) -> float:
    """The variance of the windows' counts around their trend, divided by their mean."""
    counts = collections.Counter(int((time - arrivals[0]) / window) for time in arrivals)
    periods = collections.defaultdict(list)
    for index, count in counts.items():
        periods[index // _WINDOWS_IN_A_TREND].append(count)
    # The last period is not whole.
    whole = list(periods.values())[:-1]
    squares = sum(dot(period, period) - sum(period) ** 2 / _WINDOWS_IN_A_TREND for period in whole)
    expected = sum(map(sum, whole)) * (1 - 1 / _WINDOWS_IN_A_TREND)
    return squares / expected if expected else 1.0
