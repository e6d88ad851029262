"""Reads an engine's /metrics by a table of names."""

import functools
import itertools
import math
import re
import zlib
from collections import defaultdict
from typing import TYPE_CHECKING, TypeAlias

from agent.engines.spec import Choices, MetricNames, Selector, Totals
from agent.schema.scrape import Buckets, Scrape
from parsers.events import Load

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

_Samples: TypeAlias = "list[Sample]"
_Series = dict[str | Selector, _Samples]
# The ranks of one replica each count the same requests.
_RANK_LABELS = frozenset(("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "attn_tp_rank"))


class Metrics:
    """Reads a page of metrics by an engine's table of names."""

    def __init__(self, table: MetricNames, *, has_log: bool = True) -> None:
        self.path = table.path
        self._table = table
        more = Totals() if has_log else table.without_log
        self._tokens = table.tokens | more.tokens
        self._histograms = table.histograms | more.histograms
        self._counters = table.counters | more.counters
        wanted = {*table.running, *table.waiting, *table.other_queues, *table.not_queued}
        wanted.update(table.kv_usage, table.awake, table.progress, table.cache_used, table.served)
        wanted.update(*self._tokens.values(), *self._histograms.values(), *self._counters.values())
        self._selectors = [choice for choice in wanted if isinstance(choice, Selector)]
        self.names = {choice.name if isinstance(choice, Selector) else choice for choice in wanted}
        name = rf"(?:{'|'.join(sorted(self.names))})(?:_bucket|_sum)?"
        bare = "".join(f"|(?={start})" for start in table.unprefixed)
        # Some versions and proxies write "_" for ":", and Ray adds a prefix of its own.
        self._pattern = rf"\n((?:(?:ray_)?{table.prefix}[:_]{bare})({name})[{{ ][^\r\n]*)"
        self._latest: tuple[list[tuple[str, str]], Scrape | None] = ([], None)

    def read(self, text: str) -> Scrape | None:
        """Return the page's figures, or None if it has none of the names."""
        lines = re.findall(self._pattern, f"\n{text}")
        # An idle engine's figures are as they were at the last scrape.
        earlier, scrape = self._latest
        if lines != earlier:
            series = self._series(lines)
            scrape = self._figures(series) if series else None
            self._latest = (lines, scrape)
        return scrape

    def _series(self, lines: list[tuple[str, str]]) -> _Series:
        series: _Series = defaultdict(list)
        for line, name in lines:
            series[name].extend(_samples(line))
        for selector in self._selectors:
            series[selector] = [
                sample
                for sample in series[selector.name]
                if sample.labels.get(selector.label) in selector.values
            ]
        # One value that is NaN or out of range leaves the whole figure unknown.
        return {
            name: _without_repeats(samples)
            for name, samples in series.items()
            if samples and all(0 <= sample.value < 1e18 for sample in samples)
        }

    def _figures(self, series: _Series) -> Scrape:
        table = self._table
        scrape = self._totals(series, series)
        scrape.load = self._load(series)
        scrape.progress = tuple(_total(series.get(name, [])) for name in table.progress)
        scrape.cache_used = _total(_first(series, table.cache_used))
        if served := _first(series, table.served):
            scrape.served = _total(served)
        if awake := self._by_replica(_first(series, table.awake)):
            scrape.is_asleep = not any(awake)
        parts = {labels: self._totals(series, part) for labels, part in _by_labels(series).items()}
        scrape.parts = {labels: part for labels, part in parts.items() if part != Scrape()}
        return scrape

    def _load(self, series: _Series) -> Load:
        table = self._table
        running = self._by_replica(_first(series, table.running))
        waiting = self._by_replica(_first(series, table.waiting))
        usage = self._by_replica(_first(series, table.kv_usage))
        more = sum(sum(self._by_replica(series.get(name, []))) for name in table.other_queues)
        fewer = sum(sum(self._by_replica(series.get(name, []))) for name in table.not_queued)
        return Load(
            running=round(sum(running)) if running else None,
            waiting=max(0, round(sum(waiting) + more - fewer)) if waiting else None,
            kv_usage=round(sum(usage) / len(usage), 4) if usage else None,
        )

    def _by_replica(self, samples: _Samples) -> list[float]:
        values: dict[object, float] = {}
        for sample in samples:
            replica = tuple(sample.labels.get(label) for label in self._table.replica_labels)
            values[replica] = max(values.get(replica, 0), sample.value)
        return list(values.values())

    def _totals(self, page: _Series, part: _Series) -> Scrape:
        """Return a part's totals, under the names that the whole page uses for them."""
        scrape = Scrape()
        for figure, choices in self._tokens.items():
            if samples := part.get(_published(page, choices)):
                scrape.tokens[figure] = round(_total(samples))
        for counter, choices in self._counters.items():
            if samples := part.get(_published(page, choices)):
                scrape.counters[counter] = _total(samples)
        for latency, names in self._histograms.items():
            name = next((name for name in names if f"{name}_bucket" in page), "")
            buckets = part.get(f"{name}_bucket")
            if buckets and (sums := part.get(f"{name}_sum")):
                scrape.histograms[latency] = _buckets(buckets, _total(sums))
        return scrape


def _published(series: _Series, choices: Choices) -> str | Selector:
    return next((choice for choice in choices if choice in series), "")


def _first(series: _Series, choices: Choices) -> _Samples:
    return series.get(_published(series, choices), [])


def _by_labels(series: _Series) -> dict[str, _Series]:
    """The samples that have the same labels, apart from their bucket and rank."""
    parts: dict[str, _Series] = {}
    for name, samples in series.items():
        for sample in samples:
            key = _key_of(tuple(sample.labels.items()))
            parts.setdefault(key, {}).setdefault(name, []).append(sample)
    return parts


@functools.lru_cache(maxsize=512)
def _key_of(labels: tuple[tuple[str, str], ...]) -> str:
    """A checksum, since the key is stored and a label's value may be a client's text."""
    own = sorted(each for each in labels if each[0] != "le" and each[0] not in _RANK_LABELS)
    return f"{zlib.crc32(repr(own).encode(errors='replace')):x}"


@functools.lru_cache(maxsize=512)  # most lines are as they were at the last scrape
def _samples(line: str) -> _Samples:
    # The library takes long to import, and many sidecars never scrape.
    from prometheus_client.parser import text_string_to_metric_families

    try:
        return [each for family in text_string_to_metric_families(line) for each in family.samples]
    except (ValueError, IndexError):
        return []


def _without_repeats(samples: _Samples) -> _Samples:
    """Of samples that differ only in their rank, the one that is furthest ahead."""
    if _RANK_LABELS.isdisjoint(samples[0].labels):
        return samples
    highest: dict[frozenset[tuple[str, str]], Sample] = {}
    for sample in sorted(samples, key=lambda sample: sample.value):
        labels = frozenset(item for item in sample.labels.items() if item[0] not in _RANK_LABELS)
        highest[labels] = sample
    return list(highest.values())


def _total(samples: _Samples) -> float:
    return sum(sample.value for sample in samples)


def _buckets(samples: _Samples, total: float) -> Buckets:
    up_to: dict[float, int] = defaultdict(int)
    for sample in samples:
        try:
            bound = float(sample.labels["le"])
        except (KeyError, ValueError):
            continue
        if bound >= 0:
            up_to[bound] += round(sample.value)
    bounds = sorted(bound for bound in up_to if math.isfinite(bound))
    rising = [0, *itertools.accumulate((up_to[bound] for bound in (*bounds, math.inf)), max)]
    return Buckets(bounds, [after - before for before, after in itertools.pairwise(rising)], total)
