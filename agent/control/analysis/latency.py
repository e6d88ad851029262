"""A model's percentiles, from its boxes' histograms added up."""

from collections import defaultdict
from collections.abc import Collection

import msgspec

from agent.core.histogram import Histogram, Latency
from agent.core.scraped import CoarseHistogram

_by_name = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_logged = msgspec.json.Decoder(Histogram).decode
_scraped = msgspec.json.Decoder(CoarseHistogram).decode


class MergedLatency:
    """Takes histograms as JSON, and decodes only those in `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._fine: dict[str, dict[int, int]] = {name: defaultdict(int) for name in names}
        self._coarse: dict[str, dict[tuple[float, float | None], int]] = {
            name: defaultdict(int) for name in names
        }
        self._sums = dict.fromkeys(names, 0.0)

    def add(self, logged: str, scraped: str | None) -> None:
        for name, raw in _by_name(logged).items():
            if name in self._names:
                histogram, merged = _logged(raw), self._fine[name]
                self._sums[name] += histogram.sum
                for index, count in histogram.buckets.items():
                    merged[index] += count
        for name, raw in _by_name(scraped or "{}").items():
            if name in self._names:
                coarse, edges = _scraped(raw), self._coarse[name]
                self._sums[name] += coarse.sum
                for low, high, count in coarse.buckets:
                    edges[low, high] += count

    def summaries(self) -> dict[str, Latency | None]:
        return {name: self._summary(name) for name in self._names}

    def _summary(self, name: str) -> Latency | None:
        fine = Histogram(self._fine[name], self._sums[name])
        coarse = [(*edges, count) for edges, count in self._coarse[name].items() if count]
        return CoarseHistogram(coarse).summary(fine) if coarse else fine.summary()
