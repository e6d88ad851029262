"""A snapshot in Prometheus's format. What is unknown is left out."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from agent.analysis.checks.registry import FINDING_IDS
from agent.schema.hardware import Gpu, engine_gpus, gpu_fault
from agent.schema.health import HealthState
from agent.schema.histogram import CoarseHistogram, Histogram
from agent.schema.status import LiveStatus
from parsers.events import ErrorKind, Phase

# Each row: the name, where its value is in the status document, and its help.
_COUNTERS = (
    ("engine_starts", "starts", "Number of times that the engine has started."),
    ("requests", "requests.finished", "Successful generation requests."),
    ("arrivals", "requests.arrivals", "Clients' requests of every kind that have arrived."),
    ("abandoned_requests", "requests.abandoned", "Requests whose client left before any token."),
    ("calibration_requests", "requests.calibration", "Successful requests that the sidecar sent."),
    ("embedding_requests", "requests.embeddings", "Successful embedding and rerank requests."),
    ("prompt_tokens", "requests.prompt_tokens", "Prompt tokens processed, including cached ones."),
    ("output_tokens", "requests.output_tokens", "Output tokens generated."),
    ("preemptions", "preemptions", "Requests that were preempted for lack of KV cache."),
    ("log_lines", "lines.read", "Log lines read."),
    ("log_unreadable_lines", "lines.unreadable", "Log lines that could not be parsed."),
    ("log_oversized_lines", "lines.oversized", "Log lines skipped for being over 8 MiB."),
    ("log_gaps", "lines.gaps", "Places where log text may have been lost."),
)
_GAUGES = (
    ("log_catching_up", "catching_up", "1 while the counters take in the log's earlier history."),
    (
        "startup_duration_seconds",
        "startup.seconds",
        "Time from the engine's first log line to ready.",
    ),
    ("capacity_kv_tokens", "capacity.kv_tokens", "Size of the KV cache in tokens."),
    ("capacity_context_tokens", "capacity.context_tokens", "Context length in tokens."),
    (
        "capacity_prefill_tokens",
        "capacity.prefill_tokens",
        "Maximum number of tokens in a prefill batch.",
    ),
    ("capacity_concurrency", "capacity.concurrency", "Maximum number of concurrent requests."),
    ("requests_running", "load.running", "Requests that the engine is running."),
    ("requests_open", "requests.open", "Clients' requests that have arrived and not ended."),
    ("requests_waiting", "load.waiting", "Requests waiting in the engine's queue."),
    (
        "recent_error_ratio",
        "recent.error_ratio",
        "Share of recent requests that failed or were abandoned.",
    ),
    (
        "estimated_requests_per_second",
        "estimate.requests_per_second",
        "Estimated capacity for the present traffic.",
    ),
    (
        "estimated_utilization_ratio",
        "estimate.utilization",
        "Arrival rate over estimated capacity.",
    ),
    ("kv_usage_ratio", "load.kv_usage", "Share of the KV cache in use."),
    (
        "sustained_concurrency",
        "calibration.sustained.concurrency",
        "Highest concurrency that the engine sustained in calibration.",
    ),
    ("engine_cpu_cores", "process.cpu_cores", "CPU cores in use by the engine's processes."),
    ("engine_memory_bytes", "process.memory", "Resident memory of the engine's processes."),
    (
        "sustained_images_per_second",
        "calibration.sustained.images_per_second",
        "Images per second that the engine sustained in calibration.",
    ),
    (
        "sustained_embeddings_per_second",
        "calibration.sustained.embeddings_per_second",
        "Embeddings per second that the engine sustained in calibration.",
    ),
    (
        "sustained_output_tokens_per_second",
        "calibration.sustained.output_tokens_per_second",
        "Output tokens per second that the engine sustained in calibration.",
    ),
)
# Each row: the name after gpu_, the field of a GPU, and its help.
_GPU_GAUGES = (
    ("memory_used_bytes", "memory_used", "GPU memory in use by all processes."),
    ("memory_limit_bytes", "memory_total", "Total GPU memory."),
    ("utilization_ratio", "utilization", "Share of time in which the GPU ran a kernel."),
    ("power_watts", "power", "GPU power draw in watts."),
    ("power_limit_watts", "power_limit", "Enforced GPU power limit in watts."),
    ("temperature_celsius", "temperature", "GPU core temperature in degrees Celsius."),
    (
        "ecc_uncorrected_errors",
        "ecc_uncorrected",
        "Uncorrected ECC errors since the driver loaded.",
    ),
    ("lost", "lost", "1 if the GPU has fallen off the bus."),
    (
        "remap_pending",
        "remap_pending",
        "1 if faulty GPU memory will be remapped at the next reset.",
    ),
    ("remap_failed", "remap_failed", "1 if faulty GPU memory could not be remapped."),
    ("pcie_lanes", "pcie_width", "Current width of the GPU's PCIe link in lanes."),
)
_GPU_EVENTS = (
    ("throttled", "throttle_reasons", "reason", "1 for each reason the GPU is throttled now."),
    ("xid", "xids", "code", "1 for each Xid error of the last ten minutes."),
)
_HISTOGRAMS = {
    "e2e": ("request_duration_seconds", "End-to-end time of successful requests."),
    "queue": ("queue_duration_seconds", "Time that requests waited in the engine's queue."),
    "ttft": ("time_to_first_token_seconds", "Time to the first token."),
    "tpot": ("time_per_output_token_seconds", "Time per output token after the first."),
    "time_per_token": ("time_per_token_seconds", "TGI's time per token, prefill included."),
}
_OWN_STATES = tuple(state for state in HealthState if state != HealthState.SILENT)
# From 1 ms to 512 s. These are bounds of the histogram itself, so the counts are exact.
_POWERS_OF_TWO = range(-10, 10)
_decode_histograms = msgspec.json.Decoder(
    tuple[dict[str, Histogram], dict[str, CoarseHistogram]]
).decode


class Snapshot(NamedTuple):
    """What was last committed, in a form that other threads may read."""

    status: bytes
    histograms: bytes
    # Only errors whose kind is final, since a counter may not fall.
    settled_errors: dict[str, int]
    ready: bool
    health: str
    unsent_reports: int
    most_finished: int = 0
    most_arrivals: int = 0
    # Whether each collector's latest attempt worked.
    collectors: Mapping[str, bool] = {}


def exposition(snapshot: Snapshot) -> bytes:
    return generate_latest(_SnapshotCollector(snapshot))


def exposition_of_all(snapshots: Mapping[str, Snapshot]) -> bytes:
    """Each sample is labelled with its worker."""
    return generate_latest(_WorkersCollector(snapshots))


class _WorkersCollector(Collector):
    def __init__(self, snapshots: Mapping[str, Snapshot]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for worker, snapshot in self._snapshots.items():
            for family in _SnapshotCollector(snapshot).collect():
                samples, family.samples = family.samples, []
                families.setdefault(family.name, family).samples += (
                    each._replace(labels={**each.labels, "worker": worker}) for each in samples
                )
        return iter(families.values())


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        status = msgspec.json.decode(snapshot.status, type=LiveStatus)
        if status.calibration and status.calibration.stale:
            status.calibration = None
        if status.requests.finished is not None:
            status.requests.finished = max(status.requests.finished, snapshot.most_finished)
        if status.requests.arrivals is not None:
            status.requests.arrivals = max(status.requests.arrivals, snapshot.most_arrivals)
        names = ("id", "backend", "engine_version", "model", "agent_version")
        info = GaugeMetricFamily(
            "enginewatch_info", "Engine, model and sidecar version.", labels=names
        )
        info.add_metric([getattr(status, name) or "" for name in names], 1)
        yield info
        yield _one_of("health", "state", _OWN_STATES, status.health.state)
        yield _one_of("phase", "phase", get_args(Phase), status.phase)
        findings = GaugeMetricFamily(
            "enginewatch_finding",
            "1 for each cause that makes the worker slower or fail now.",
            labels=["id"],
        )
        for name in FINDING_IDS if status.recent or status.findings else ():
            findings.add_metric([name], any(each.id == name for each in status.findings))
        yield findings
        errors = CounterMetricFamily(
            "enginewatch_errors", "Engine faults and failed requests.", labels=["kind"]
        )
        for kind in get_args(ErrorKind) if status.backend else ():
            errors.add_metric([kind], snapshot.settled_errors.get(kind, 0))
        yield errors
        for family, rows in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, path, text in rows:
                if (value := _lookup(status, path)) is not None:
                    yield family(f"enginewatch_{name}", text, value)
        yield GaugeMetricFamily(
            "enginewatch_unsent_reports",
            "Reports that the control server has not confirmed.",
            snapshot.unsent_reports,
        )
        collectors = GaugeMetricFamily(
            "enginewatch_collector_success",
            "1 if the collector's latest attempt raised no error.",
            labels=["collector"],
        )
        for name, has_worked in snapshot.collectors.items():
            collectors.add_metric([name], has_worked)
        if collectors.samples:
            yield collectors
        yield from _gpus(engine_gpus(status.gpus))
        yield from _histograms(*_decode_histograms(snapshot.histograms))


def _gpus(gpus: list[Gpu]) -> Iterator[Metric]:
    for name, field, text in _GPU_GAUGES:
        family = GaugeMetricFamily(f"enginewatch_gpu_{name}", text, labels=["gpu"])
        for gpu in gpus:
            if (value := getattr(gpu, field)) is not None:
                family.add_metric([str(gpu.id)], value)
        if family.samples:
            yield family
    for name, field, label, text in _GPU_EVENTS:
        family = GaugeMetricFamily(f"enginewatch_gpu_{name}", text, labels=["gpu", label])
        for gpu in gpus:
            for value in getattr(gpu, field) or ():
                family.add_metric([str(gpu.id), str(value)], 1)
        if family.samples:
            yield family
    if gpus:
        text = "1 if the GPU has a hardware fault. Errors that programs cause do not count."
        family = GaugeMetricFamily("enginewatch_gpu_fault", text, labels=["gpu"])
        for gpu in gpus:
            family.add_metric([str(gpu.id)], gpu_fault(gpu) is not None)
        yield family


def _histograms(
    logged: dict[str, Histogram], scraped: dict[str, CoarseHistogram]
) -> Iterator[Metric]:
    for figure, (name, text) in _HISTOGRAMS.items():
        # One series has one set of bounds, so it cannot mix the two.
        if fine := logged.get(figure):
            buckets = [(repr(2.0**power), fine.count_up_to(power)) for power in _POWERS_OF_TWO]
            buckets.append(("+Inf", fine.count))
            yield HistogramMetricFamily(f"enginewatch_{name}", text, buckets, fine.sum)
        elif coarse := scraped.get(figure):
            bounds = ("+Inf" if high is None else repr(high) for _, high, _ in coarse.buckets)
            counts = itertools.accumulate(count for _, _, count in coarse.buckets)
            buckets = list(dict(zip(bounds, counts, strict=True)).items())
            yield HistogramMetricFamily(f"enginewatch_{name}", text, buckets, coarse.sum)


def _one_of(name: str, label: str, values: tuple[str, ...], current: str) -> Metric:
    family = GaugeMetricFamily(
        f"enginewatch_{name}", f"1 for the current {label}, and 0 for the others.", labels=[label]
    )
    for value in values:
        family.add_metric([value], value == current)
    return family


def _lookup(status: LiveStatus, path: str) -> float | None:
    value: object = status
    for key in path.split("."):
        value = None if value is None else getattr(value, key)
    return value if isinstance(value, int | float) else None
