"""The table of figures. A row drives a metric, the history, a chart, a column and the manual."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

Combine = Callable[[Sequence[float]], float]
Unit = Literal["", "%", "s", "W", "°C"]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


class Merge(NamedTuple):
    """How several values become one. A worker's GPUs combine as workers do."""

    over_time: Combine = mean
    over_workers: Combine = mean
    # If it is set, both are a mean that is weighted by the sum of these figures of the history.
    weights: tuple[str, ...] = ()


class History(NamedTuple):
    """How the control server keeps a figure for each minute, and draws it."""

    # The name is stored and published, so it never changes.
    name: str
    merge: Merge
    # The title of its chart, which figures of one unit may share, and the label of its line.
    chart: str | None = None
    line: str = ""


class Column(NamedTuple):
    """A column of the table of workers."""

    # Its name in the CSV and in a link that sorts by it.
    name: str
    title: str
    period: Literal["Recent", "Now"]
    # Where the server's view of a worker has it already. Any other is added to the digest.
    in_view: str | None = None


class Figure(NamedTuple):
    # Where it is in the status. `gpus.NAME` is of each GPU. None if the server works it out.
    path: str | None
    help: str
    # Its name after `enginewatch_`. That of a counter ends in `_total`.
    metric: str | None = None
    unit: Unit = ""
    history: History | None = None
    column: Column | None = None


def lookup(document: object, path: str) -> Any:
    """Return the value at a path such as `load.running`, or None if a part of it is None."""
    for name in path.split("."):
        document = None if document is None else getattr(document, name)
    return document


AMOUNT = Merge(over_workers=sum)
_PER_REQUEST = Merge(weights=("requests_per_second",))
_PER_OUTCOME = Merge(weights=("requests_per_second", "failures_per_second"))
_PER_PROMPT_TOKEN = Merge(weights=("prompt_tokens_per_second",))
_OPEN = "Running and waiting requests"
_LENGTHS = "Mean length in tokens"

# Metrics, charts and columns are each shown in this order.
FIGURES = [
    Figure("starts", "Number of times that the engine has started.", "engine_starts_total"),
    Figure("requests.finished", "Successful generation requests.", "requests_total"),
    Figure(
        "requests.arrivals", "Clients' requests of every kind that have arrived.", "arrivals_total"
    ),
    Figure(
        "requests.abandoned",
        "Requests whose client left before any token.",
        "abandoned_requests_total",
    ),
    Figure(
        "requests.calibration",
        "Successful requests that the sidecar sent.",
        "calibration_requests_total",
    ),
    Figure(
        "requests.embeddings",
        "Successful embedding and rerank requests.",
        "embedding_requests_total",
    ),
    Figure(
        "requests.prompt_tokens",
        "Prompt tokens processed, including cached ones.",
        "prompt_tokens_total",
    ),
    Figure("requests.output_tokens", "Output tokens generated.", "output_tokens_total"),
    Figure(
        "preemptions", "Requests that were preempted for lack of KV cache.", "preemptions_total"
    ),
    Figure("lines.read", "Log lines read.", "log_lines_total"),
    Figure("lines.unreadable", "Log lines that could not be parsed.", "log_unreadable_lines_total"),
    Figure(
        "lines.oversized", "Log lines skipped for being over 8 MiB.", "log_oversized_lines_total"
    ),
    Figure("lines.gaps", "Places where log text may have been lost.", "log_gaps_total"),
    Figure(
        "catching_up", "1 while the counters take in the log's earlier history.", "log_catching_up"
    ),
    Figure(
        "startup.seconds",
        "Time from the engine's first log line to ready.",
        "startup_duration_seconds",
    ),
    Figure("capacity.kv_tokens", "Size of the KV cache in tokens.", "capacity_kv_tokens"),
    Figure("capacity.context_tokens", "Context length in tokens.", "capacity_context_tokens"),
    Figure(
        "capacity.prefill_tokens",
        "Maximum number of tokens in a prefill batch.",
        "capacity_prefill_tokens",
    ),
    Figure(
        "capacity.concurrency", "Maximum number of concurrent requests.", "capacity_concurrency"
    ),
    Figure("requests.open", "Clients' requests that have arrived and not ended.", "requests_open"),
    Figure(
        "recent.requests_per_second",
        "Successful requests per second.",
        column=Column(
            "recent_requests_per_second", "Req/s", "Recent", "recent.requests_per_second"
        ),
    ),
    Figure(
        "recent.latency.ttft",
        "Time to the first token.",
        unit="s",
        column=Column("recent_ttft_p95", "TTFT p95", "Recent", "recent.ttft"),
    ),
    Figure(
        "recent.latency.e2e",
        "End-to-end time of successful requests.",
        unit="s",
        column=Column("recent_e2e_p95", "E2E p95", "Recent", "recent.e2e"),
    ),
    Figure(
        "recent.error_ratio",
        "Share of recent requests that failed or were abandoned.",
        "recent_error_ratio",
        unit="%",
        column=Column("recent_error_ratio", "Failed", "Recent", "recent.error_ratio"),
    ),
    Figure(
        "load.running",
        "Requests that the engine is running.",
        "requests_running",
        column=Column("running", "Run", "Now", "load.running"),
    ),
    Figure(
        "load.waiting",
        "Requests waiting in the engine's queue.",
        "requests_waiting",
        column=Column("waiting", "Wait", "Now", "load.waiting"),
    ),
    Figure(
        "load.kv_usage",
        "Share of the KV cache in use.",
        "kv_usage_ratio",
        unit="%",
        column=Column("kv_usage", "KV", "Now", "load.kv_usage"),
    ),
    Figure(
        "load.output_tokens_per_second",
        "Output tokens generated per second.",
        column=Column("output_tokens_per_second", "Tok/s", "Now", "load.output_tokens_per_second"),
    ),
    Figure(
        "estimate.requests_per_second",
        "Estimated capacity for the present traffic.",
        "estimated_requests_per_second",
    ),
    Figure(
        "estimate.utilization",
        "Arrival rate over estimated capacity.",
        "estimated_utilization_ratio",
    ),
    Figure("process.cpu_cores", "CPU cores in use by the engine's processes.", "engine_cpu_cores"),
    Figure("process.memory", "Resident memory of the engine's processes.", "engine_memory_bytes"),
    Figure(
        "calibration.sustained.concurrency",
        "Highest concurrency that the engine sustained in calibration.",
        "sustained_concurrency",
    ),
    Figure(
        "calibration.sustained.images_per_second",
        "Images per second that the engine sustained in calibration.",
        "sustained_images_per_second",
    ),
    Figure(
        "calibration.sustained.embeddings_per_second",
        "Embeddings per second that the engine sustained in calibration.",
        "sustained_embeddings_per_second",
    ),
    Figure(
        "calibration.sustained.output_tokens_per_second",
        "Output tokens per second that the engine sustained in calibration.",
        "sustained_output_tokens_per_second",
    ),
    Figure(
        "last_minute.requests_per_second",
        "Successful requests per second, including embedding and rerank requests.",
        history=History("requests_per_second", AMOUNT, "Requests per second", "succeeded"),
    ),
    Figure(
        None,
        "Failed and abandoned requests per second.",
        history=History("failures_per_second", AMOUNT, "Requests per second", "failed"),
    ),
    Figure(
        "last_minute.output_tokens_per_second",
        "Output tokens per second.",
        history=History("output_tokens_per_second", AMOUNT, "Tokens per second", "output"),
    ),
    Figure(
        "last_minute.prompt_tokens_per_second",
        "Prompt tokens per second, including cached ones.",
        history=History("prompt_tokens_per_second", AMOUNT, "Tokens per second", "prompt"),
    ),
    Figure(
        "last_minute.mean_output_tokens",
        "Mean length of a reply in tokens.",
        history=History("mean_output_tokens", _PER_REQUEST, _LENGTHS, "output"),
    ),
    Figure(
        "last_minute.mean_prompt_tokens",
        "Mean length of a prompt in tokens.",
        history=History("mean_prompt_tokens", _PER_REQUEST, _LENGTHS, "prompt"),
    ),
    Figure(
        "last_minute.error_ratio",
        "Share of failed and abandoned requests among those and the successes.",
        unit="%",
        history=History("error_ratio", _PER_OUTCOME, "Share of requests that failed", "failed"),
    ),
    Figure(
        None,
        "Errors of every kind in the minute, including clients' own mistakes.",
        history=History("errors_per_minute", AMOUNT, "Errors of all kinds per minute", "errors"),
    ),
    Figure(
        "last_minute.running",
        "Mean number of running requests.",
        history=History("running", AMOUNT, _OPEN, "running"),
    ),
    Figure(
        "last_minute.waiting",
        "Mean number of waiting requests.",
        history=History("waiting", AMOUNT, _OPEN, "waiting"),
    ),
    Figure(
        "last_minute.kv_usage",
        "Mean share of the KV cache in use.",
        unit="%",
        history=History("kv_usage", Merge(), "KV cache", "used"),
    ),
    Figure(
        "last_minute.cache_hit_ratio",
        "Share of prompt tokens that came from the prefix cache.",
        unit="%",
        history=History("cache_hit_ratio", _PER_PROMPT_TOKEN, "KV cache", "hits"),
    ),
    Figure(
        None,
        "Preemptions per second.",
        history=History("preemptions_per_second", AMOUNT, "Preemptions per second", "preemptions"),
    ),
    Figure(
        "gpus.memory_used",
        "GPU memory in use by all processes.",
        "gpu_memory_used_bytes",
        history=History("gpu_memory_used", AMOUNT),
    ),
    Figure("gpus.memory_total", "Total GPU memory.", "gpu_memory_limit_bytes"),
    Figure(
        "gpus.utilization",
        "Share of time in which the GPU ran a kernel.",
        "gpu_utilization_ratio",
        unit="%",
        history=History("gpu_utilization", Merge(), "GPU utilization", "utilization"),
    ),
    Figure(
        "gpus.power",
        "GPU power draw in watts.",
        "gpu_power_watts",
        unit="W",
        history=History("gpu_power", AMOUNT, "GPU power, in total", "power"),
    ),
    Figure("gpus.power_limit", "Enforced GPU power limit in watts.", "gpu_power_limit_watts"),
    Figure(
        "gpus.temperature",
        "GPU core temperature in degrees Celsius.",
        "gpu_temperature_celsius",
        unit="°C",
        history=History(
            "gpu_temperature", Merge(max, max), "Temperature of the hottest GPU", "temperature"
        ),
    ),
    Figure(
        "gpus.ecc_uncorrected",
        "Uncorrected ECC errors since the driver loaded.",
        "gpu_ecc_uncorrected_errors",
    ),
    Figure("gpus.lost", "1 if the GPU has fallen off the bus.", "gpu_lost"),
    Figure(
        "gpus.remap_pending",
        "1 if faulty GPU memory will be remapped at the next reset.",
        "gpu_remap_pending",
    ),
    Figure(
        "gpus.remap_failed", "1 if faulty GPU memory could not be remapped.", "gpu_remap_failed"
    ),
    Figure("gpus.pcie_width", "Current width of the GPU's PCIe link in lanes.", "gpu_pcie_lanes"),
]
