"""Reads an engine's /metrics by a table of names."""

import functools
import itertools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from agent.engines.dialect import Routes
from agent.schema.scrape import Buckets, Scrape
from parsers.events import Load

Names = tuple[str, ...]
_Series = dict[str, list[Sample]]
# Gauges add up over these labels' values. Under any other label, ranks repeat one figure.
_REPLICA_LABELS = ("engine", "dp_rank")
# The ranks of one replica each count the same requests.
_RANK_LABELS = frozenset(("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "attn_tp_rank"))
# By the id of a table of names.
_last_readings: dict[int, tuple[list[tuple[str, str]], Scrape | None]] = {}


class Metrics(NamedTuple):
    """Names without the prefix. Of several for one figure, the first that is published counts.

    A name such as "request_success_total finished_reason=stop|length" selects by a label.
    """

    prefix: str
    running: Names
    waiting: Names
    kv_usage: Names = ()
    tokens: Mapping[str, Names] = {}
    histograms: Mapping[str, Names] = {}
    # All of these count.
    progress: Names = ()
    cache_used: Names = ()
    served: Names = ()
    counters: Mapping[str, Names] = {}
    # Gauges to add to `waiting`, and those that it includes although they are no queue.
    other_queues: Names = ()
    not_queued: Names = ()
    awake: Names = ()
    # Names that the engine publishes without its prefix.
    unprefixed: Names = ()

    @property
    def selectors(self) -> set[str]:
        selectors = {*self.running, *self.waiting, *self.kv_usage, *self.progress, *self.served}
        selectors.update(self.other_queues, self.not_queued, self.awake, self.cache_used)
        selectors.update(*self.tokens.values(), *self.histograms.values(), *self.counters.values())
        return selectors

    @property
    def names(self) -> set[str]:
        return {selector.partition(" ")[0] for selector in self.selectors}

    def scrape(self, engine: Routes) -> Scrape | None:
        return self.read(engine.text("/metrics") or "")

    def read(self, text: str) -> Scrape | None:
        """None if the text has none of the names."""
        lines = self._lines(text)
        # An idle engine's figures are as they were at the last scrape.
        earlier, scrape = _last_readings.get(id(self), (None, None))
        if lines != earlier:
            scrape = self._figures(self._series(lines))
            _last_readings[id(self)] = (lines, scrape)
        return scrape

    def _figures(self, series: _Series) -> Scrape | None:
        if not series:
            return None

        def first(names: Names, ending: str = "") -> str:
            return next((name for name in names if name + ending in series), "")

        running, waiting, usage = (
            _by_replica(series.get(first(names), ()))
            for names in (self.running, self.waiting, self.kv_usage)
        )
        if waiting:
            waiting += (n for name in self.other_queues for n in _by_replica(series.get(name, ())))
            waiting += (-n for name in self.not_queued for n in _by_replica(series.get(name, ())))
        awake = _by_replica(series.get(first(self.awake), ()))
        chosen = _Chosen(
            {figure: first(names) for figure, names in self.tokens.items()},
            {figure: first(names, "_bucket") for figure, names in self.histograms.items()},
            {figure: first(names) for figure, names in self.counters.items()},
        )
        scrape = chosen.totals(series)
        scrape.load = Load(
            running=round(sum(running)) if running else None,
            waiting=max(0, round(sum(waiting))) if waiting else None,
            kv_usage=round(sum(usage) / len(usage), 4) if usage else None,
        )
        scrape.progress = tuple(_total(series.get(name, ())) for name in self.progress)
        scrape.cache_used = _total(series.get(first(self.cache_used), ()))
        scrape.served = _total(series[name]) if (name := first(self.served)) else None
        scrape.is_asleep = not any(awake) if awake else None
        parts = {labels: chosen.totals(part) for labels, part in _by_labels(series).items()}
        scrape.parts = {labels: part for labels, part in parts.items() if part != Scrape()}
        return scrape

    def _lines(self, text: str) -> list[tuple[str, str]]:
        """Those that are wanted, each with its name."""
        # Some versions and proxies write "_" for ":", and Ray adds a prefix of its own.
        name = rf"(?:{'|'.join(sorted(self.names))})(?:_bucket|_sum)?"
        bare = "".join(f"|(?={each})" for each in self.unprefixed)
        wanted = rf"\n((?:(?:ray_)?{self.prefix}[:_]{bare})({name})[{{ ][^\r\n]*)"
        return re.findall(wanted, f"\n{text}")

    def _series(self, lines: list[tuple[str, str]]) -> _Series:
        selectors = [each for each in self.selectors if " " in each]
        series = defaultdict(list)
        for line, name in lines:
            series[name].extend(_samples(line))
        for selector in selectors:
            name, label, values = re.split("[ =]", selector)
            chosen = values.split("|")
            series[selector] = [each for each in series[name] if each.labels.get(label) in chosen]
        # One value that is NaN or out of range leaves the whole figure unknown.
        return {
            name: _without_repeats(samples)
            for name, samples in series.items()
            if samples and all(0 <= sample.value < 1e18 for sample in samples)
        }


class _Chosen(NamedTuple):
    """For each figure, the name under which this page has it."""

    tokens: dict[str, str]
    histograms: dict[str, str]
    counters: dict[str, str]

    def totals(self, series: _Series) -> Scrape:
        return Scrape(
            tokens={
                figure: round(_total(series[name]))
                for figure, name in self.tokens.items()
                if name in series
            },
            histograms={
                figure: _buckets(series[f"{name}_bucket"], _total(series[f"{name}_sum"]))
                for figure, name in self.histograms.items()
                if f"{name}_sum" in series and f"{name}_bucket" in series
            },
            counters={
                figure: _total(series[name])
                for figure, name in self.counters.items()
                if name in series
            },
        )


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
def _samples(line: str) -> list[Sample]:
    try:
        return [each for family in text_string_to_metric_families(line) for each in family.samples]
    except (ValueError, IndexError):
        return []


def _without_repeats(samples: list[Sample]) -> list[Sample]:
    """Of samples that differ only in their rank, the one that is furthest ahead."""
    if _RANK_LABELS.isdisjoint(samples[0].labels):
        return samples
    highest: dict[frozenset[tuple[str, str]], Sample] = {}
    for sample in sorted(samples, key=lambda sample: sample.value):
        labels = frozenset(item for item in sample.labels.items() if item[0] not in _RANK_LABELS)
        highest[labels] = sample
    return list(highest.values())


def _total(samples: Iterable[Sample]) -> float:
    return sum(sample.value for sample in samples)


def _by_replica(samples: Iterable[Sample]) -> list[float]:
    values: dict[object, float] = {}
    for sample in samples:
        replica = tuple(sample.labels.get(label) for label in _REPLICA_LABELS)
        values[replica] = max(values.get(replica, 0), sample.value)
    return list(values.values())


def _buckets(samples: Iterable[Sample], total: float) -> Buckets:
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
