"""A model's percentiles, from its boxes' histograms added up."""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec

from agent.core.histogram import BUCKETS_PER_DOUBLING, Histogram, Latency
from agent.core.scraped import CoarseHistogram
from agent.core.status import Latencies

# Beyond it lies no real time.
_WIDEST_BUCKET = 32 * BUCKETS_PER_DOUBLING


class DenseHistogram(msgspec.Struct, omit_defaults=True, gc=False):
    """As it is stored. Lists decode and add several times as fast as a report's sparse buckets."""

    first: int = 0
    counts: list[int] = []
    sum: float = 0.0
    # Instead of the counts, in a row of revision 0001.
    buckets: dict[int, int] = {}


_decode_logged = msgspec.json.Decoder(dict[str, DenseHistogram]).decode
_decode_scraped = msgspec.json.Decoder(dict[str, CoarseHistogram]).decode


def densely(histograms: Mapping[str, Histogram]) -> dict[str, DenseHistogram]:
    return {
        name: _dense(each.buckets, each.sum)
        for name, each in histograms.items()
        if name in Latencies.__struct_fields__
    }


def _dense(buckets: dict[int, int], total: float) -> DenseHistogram:
    real = [index for index in buckets if -_WIDEST_BUCKET <= index <= _WIDEST_BUCKET]
    if not real:
        return DenseHistogram()
    span = range(min(real), max(real) + 1)
    return DenseHistogram(span.start, [buckets.get(index, 0) for index in span], total)


class MergedLatency:
    def __init__(self, names: Collection[str]) -> None:
        self._fine = {name: [0] * (2 * _WIDEST_BUCKET + 1) for name in names}
        self._coarse: dict[str, dict[tuple[float, float | None], int]] = {
            name: defaultdict(int) for name in names
        }
        self._sums = dict.fromkeys(names, 0.0)

    def add(self, logged: str, scraped: str) -> None:
        """Of one box, as they are stored."""
        for name, each in _decode_logged(logged).items():
            if merged := self._fine.get(name):
                dense = _dense(each.buckets, each.sum) if each.buckets else each
                start = dense.first + _WIDEST_BUCKET
                span = slice(start, start + len(dense.counts))
                merged[span] = map(operator.add, merged[span], dense.counts)
                self._sums[name] += dense.sum
        for name, coarse in _decode_scraped(scraped).items():
            if name in self._coarse:
                for low, high, count in coarse.buckets:
                    self._coarse[name][low, high] += count
                self._sums[name] += coarse.sum

    def summaries(self) -> dict[str, Latency | None]:
        return {name: self._summary(name) for name in self._sums}

    def _summary(self, name: str) -> Latency | None:
        counts = enumerate(self._fine[name], -_WIDEST_BUCKET)
        fine = Histogram({index: count for index, count in counts if count}, self._sums[name])
        coarse = [(*edges, count) for edges, count in self._coarse[name].items() if count]
        return CoarseHistogram(coarse).summary(fine) if coarse else fine.summary()
