"""The workload to plan for: the lengths and the peak rate of recorded traffic."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.analysis.capacity.prediction import saturated_rate
from agent.analysis.capacity.spread import Spread, spread_of
from agent.loadtest.workloads.samples import Sample
from agent.render.units import duration, number, percent, plural
from agent.schema.capacity import Mix, PerformanceModel

MINUTE = 60.0
_PEAK_SECONDS = 300.0
# A minute's rate or a period's lengths count only if they differ by this share, and by so many
# standard deviations. The queueing model already allows for chance.
_NOTABLE = 0.15
_DEVIATIONS = 4.0
# Where only mean lengths are known, lengths are taken to vary by as much as their mean.
_USUAL_DEVIATION = 1.0
_CHART_POINTS = 300
# Keeps a request at the very end of a window out of it, whatever the rounding.
_EDGE = 1e-7


class Arrivals(NamedTuple):
    """One request of a trace, or a minute of a history."""

    time: float
    requests: float
    mix: Mix


class Window(NamedTuple):
    start: float
    seconds: float
    requests: float
    mix: Mix

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


class Workload(NamedTuple):
    mix: Mix
    # In requests per second. None for a trace whose requests all have the same time.
    peak_rate: float | None
    # The whole period's rate divided by the peak's, and its mean reply length.
    mean_share: float = 1.0
    mean_output_tokens: float | None = None
    spread: Spread = Spread()
    # Where the figures come from, and which period is the peak.
    source: str | None = None
    peak: str | None = None
    # Seconds from the start, and requests per second.
    rates: Sequence[tuple[float, float]] = ()
    warnings: Sequence[str] = ()


class Traffic:
    """Arrivals in order of time, and their totals over any window."""

    def __init__(self, arrivals: Sequence[Arrivals], seconds: float) -> None:
        self._times = [each.time for each in arrivals]
        self._seconds = seconds
        self._requests = _running_total([each.requests for each in arrivals])
        self._tokens = [
            _running_total([each.requests * getattr(each.mix, length) for each in arrivals])
            for length in Mix.__struct_fields__
        ]

    def whole(self) -> Window:
        return self._window(self._times[0], self._seconds, 0, len(self._times))

    def busiest(self, seconds: float) -> Window:
        if seconds >= self._seconds:
            return self.whole()

        def requests_from(first: int) -> float:
            return self._requests[self._end(self._times[first], seconds)] - self._requests[first]

        return self._from(self._times[max(range(len(self._times)), key=requests_from)], seconds)

    def peak(self) -> Window:
        """Return the busiest five minutes, or the busiest minute if it stands out from them."""
        longer, minute = self.busiest(_PEAK_SECONDS), self.busiest(MINUTE)
        expected = longer.rate * minute.seconds
        excess = max(_NOTABLE * expected, _DEVIATIONS * math.sqrt(expected))
        return minute if minute.requests > expected + excess else longer

    def windows(self, seconds: float) -> list[Window]:
        """Return a window from the first arrival of each minute."""
        if seconds >= self._seconds:
            return [self.whole()]
        minutes = itertools.groupby(self._times, lambda time: time // MINUTE)
        return [self._from(next(times), seconds) for _, times in minutes]

    def rates(self) -> list[tuple[float, float]]:
        """Return the rate in each of a few hundred equal parts of the period."""
        step = MINUTE * math.ceil(self._seconds / MINUTE / _CHART_POINTS)
        offsets = [step * index for index in range(int(self._seconds // step))]
        return [(offset, self._from(self._times[0] + offset, step).rate) for offset in offsets]

    def _end(self, start: float, seconds: float) -> int:
        return bisect.bisect_left(self._times, start + seconds - _EDGE)

    def _from(self, start: float, seconds: float) -> Window:
        first = bisect.bisect_left(self._times, start)
        return self._window(start, seconds, first, self._end(start, seconds))

    def _window(self, start: float, seconds: float, first: int, end: int) -> Window:
        requests = self._requests[end] - self._requests[first]
        lengths = ((totals[end] - totals[first]) / (requests or 1) for totals in self._tokens)
        return Window(start, seconds, requests, Mix(*(round(mean, 1) for mean in lengths)))


def workload_of(
    traffic: Traffic,
    model: PerformanceModel,
    describe_time: Callable[[float], str],
    deviation: float = _USUAL_DEVIATION,
) -> tuple[Workload, Window]:
    """Return the workload and its peak. `deviation` is the lengths' own, over their mean.

    It has the peak's rate and the whole period's lengths. If lengths change with the time of day,
    that would be too much or too little, and it is the period that needs the most workers instead.
    """

    def busy_workers(window: Window) -> float:
        return window.rate / (saturated_rate(model, window.mix) or math.inf)

    whole = traffic.whole()
    busiest = traffic.peak()
    peak = busiest._replace(mix=whole.mix)
    heaviest = max([busiest, *traffic.windows(_PEAK_SECONDS)], key=busy_workers)
    by_chance = _DEVIATIONS * deviation / math.sqrt(max(1.0, heaviest.requests))
    difference = abs(busy_workers(heaviest) - busy_workers(peak))
    kind = "busiest"
    if difference > max(_NOTABLE, by_chance) * busy_workers(peak):
        peak, kind = heaviest, "most demanding"
    length = "minute" if peak.seconds == MINUTE else duration(peak.seconds)
    words = f"the {kind} {length}, from {describe_time(peak.start)}"
    workload = Workload(
        mix=peak.mix,
        peak_rate=peak.rate,
        mean_share=whole.rate / peak.rate,
        mean_output_tokens=whole.mix.output_tokens,
        peak="the mean of the whole period" if peak.seconds == whole.seconds else words,
        rates=traffic.rates(),
    )
    return workload, peak


def workload_of_trace(path: Path, model: PerformanceModel) -> Workload:
    from agent.loadtest.workloads.traces import read_trace

    samples, skipped = read_trace(path)
    lengths = [(sample.input_tokens or 1, sample.output_tokens or 1) for sample in samples]
    times = [sample.at or 0.0 for sample in samples]
    # The last request is followed by a gap too.
    seconds = times[-1] * len(times) / max(1, len(times) - 1)
    arrivals = [Arrivals(time, 1, Mix(*pair)) for time, pair in zip(times, lengths, strict=True)]
    traffic = Traffic(arrivals, seconds or MINUTE)
    spread = spread_of(lengths)
    workload, peak = workload_of(traffic, model, _offset, max(spread.input, spread.output))
    during = slice(*(bisect.bisect_left(times, peak.start + end) for end in (0, peak.seconds)))
    has_own_lengths = peak.mix != traffic.whole().mix
    workload = workload._replace(
        spread=spread_of(lengths[during] if has_own_lengths else lengths, times[during]),
        source=f"{path}, {plural(len(samples), 'request')} in {duration(seconds)}",
        warnings=_doubts(path, samples, skipped, model),
    )
    return workload if seconds else workload._replace(peak_rate=None, peak=None, rates=())


def _running_total(values: list[float]) -> list[float]:
    return list(itertools.accumulate(values, initial=0.0))


def _offset(seconds: float) -> str:
    return f"{duration(round(seconds))} into the trace" if seconds >= 1 else "the trace's start"


def _doubts(path: Path, samples: list[Sample], skipped: int, model: PerformanceModel) -> list[str]:
    doubts = []
    if skipped:
        doubts.append(f"Left out {plural(skipped, 'row')} of {path} with no input or no output.")
    longest = min(filter(None, (model.context_tokens, model.kv_tokens)), default=math.inf)
    totals = ((sample.input_tokens or 0) + (sample.output_tokens or 0) for sample in samples)
    if too_long := sum(total > longest for total in totals):
        doubts.append(
            f"The engine would refuse {too_long:,} of the trace's requests "
            f"({percent(too_long / len(samples))}), which are longer than its limit of "
            f"{number(longest)} tokens. The plan counts them as served."
        )
    if shared := _shared_share(samples):
        doubts.append(
            f"Up to {percent(shared)} of the trace's prompt tokens could come from a prefix cache. "
            "The plan counts on that only as far as --cache-hit-ratio says."
        )
    return doubts


def _shared_share(samples: list[Sample]) -> float:
    """Return the share of prompt tokens that are in a block which an earlier prompt had."""
    seen: set[tuple[int, int]] = set()
    shared = 0
    for sample in samples:
        repeated = itertools.takewhile(seen.__contains__, sample.blocks)
        shared += min(sum(tokens for _, tokens in repeated), sample.input_tokens or 0)
        seen.update(sample.blocks)
    return shared / sum(sample.input_tokens or 1 for sample in samples)
