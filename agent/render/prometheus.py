"""Metrics in Prometheus's format. What is unknown is left out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

Source = TypeVar("Source")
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


def page(metrics: Sequence[Metric[Source]], sources: Mapping[str | None, Source]) -> bytes:
    """Return the page. A source whose key is not None has that as its `worker` label."""
    # Imported here, since the library adds to the start and the memory of a sidecar nobody scrapes.
    from prometheus_client import core, generate_latest

    kinds = {
        "counter": core.CounterMetricFamily,
        "gauge": core.GaugeMetricFamily,
        "histogram": core.HistogramMetricFamily,
    }
    families = (_family(kinds[metric.kind], metric, sources) for metric in metrics)
    filled = [family for family in families if family.samples]
    return generate_latest(SimpleNamespace(collect=lambda: filled))


def _family(kind: Any, metric: Metric[Source], sources: Mapping[str | None, Source]) -> Any:
    labels = (*metric.labels, "worker")
    family = kind(f"enginewatch_{metric.name}", metric.help, labels=labels)
    count = len(metric.labels)
    for worker, source in sources.items():
        for sample in metric.read(source):
            values = [str(value) for value in sample[:count]]
            if sample[count] is not None:
                family.add_metric(values if worker is None else [*values, worker], *sample[count:])
    return family
