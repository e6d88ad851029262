"""Metrics in Prometheus's format. What is unknown is left out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

Source = TypeVar("Source")
_KINDS: dict[str, Any] = {
    "counter": core.CounterMetricFamily,
    "gauge": core.GaugeMetricFamily,
    "histogram": core.HistogramMetricFamily,
}
# The values of a metric's labels, and then its value, or a histogram's buckets and sum.
Samples = Iterable[tuple[Any, ...]]


class Metric(NamedTuple, Generic[Source]):
    # Its name after `enginewatch_`.
    name: str
    help: str
    labels: tuple[str, ...]
    read: Callable[[Source], Samples]
    is_histogram: bool = False

    @property
    def kind(self) -> str:
        if self.is_histogram:
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


class _Page(Collector):
    def __init__(self, families: Iterator[core.Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[core.Metric]:
        return self._families


def page(metrics: Sequence[Metric[Source]], sources: Mapping[str | None, Source]) -> bytes:
    """Return the page. A source whose key is not None has that as its `worker` label."""
    families = (_family(metric, sources) for metric in metrics)
    return generate_latest(_Page(family for family in families if family.samples))


def _family(metric: Metric[Source], sources: Mapping[str | None, Source]) -> core.Metric:
    labels = (*metric.labels, "worker")
    family = _KINDS[metric.kind](f"enginewatch_{metric.name}", metric.help, labels=labels)
    count = len(metric.labels)
    for worker, source in sources.items():
        for sample in metric.read(source):
            values = [str(value) for value in sample[:count]]
            if sample[count] is not None:
                family.add_metric(values if worker is None else [*values, worker], *sample[count:])
    return family  # type: ignore[no-any-return]
