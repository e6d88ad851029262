"""A calibration's result, as it is printed, cached and reported."""

from typing import Literal

import msgspec

from agent.schema.capacity import LimitedBy, PerformanceModel
from agent.schema.histogram import Latency

# Repeats that differ by more than this say too little to compare workers by.
_NOISY_SPREAD = 0.15


def is_lower_bound(limited_by: str) -> bool:
    return limited_by in ("budget", "client", "max_concurrency")


def is_noisy(spread: float | None) -> bool:
    return (spread or 0) > _NOISY_SPREAD


class Image(msgspec.Struct, frozen=True):
    width: int = 512
    height: int = 512
    steps: int = 20


class Throughput(msgspec.Struct, kw_only=True):
    """An engine makes text, images or embeddings, and has a rate in that unit alone."""

    output_tokens_per_second: float | None = None
    images_per_second: float | None = None
    embeddings_per_second: float | None = None

    @property
    def throughput(self) -> float | None:
        return self.images_per_second or self.embeddings_per_second or self.output_tokens_per_second

    @property
    def unit(self) -> str:
        if self.embeddings_per_second is not None:
            return "embeddings/s"
        return "output tokens/s" if self.images_per_second is None else "images/s"


class Run(Throughput, kw_only=True):
    """One level of load. Rates and latencies cover its successful requests."""

    concurrency: int | None = None
    rate: float | None = None
    succeeded: int = 0
    failed: int = 0
    errors: dict[str, int] = {}
    duration: float | None = None
    requests_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    goodput: float | None = None
    client_bound: bool = False
    ttft: Latency | None = None
    tpot: Latency | None = None
    itl: Latency | None = None
    e2e: Latency | None = None


class Sustained(Throughput, kw_only=True):
    concurrency: int
    limited_by: LimitedBy | Literal[""] = ""
    # The throughput each time that this load was measured. The rate above is their median.
    repeats: list[float] = []
    # Their standard deviation over their mean.
    spread: float | None = None
    prompt_tokens_per_second: float | None = None
    # The test ended before the engine's limit or ran on a busy host, so it may take much more.
    lower_bound: bool = False
    noisy: bool = False
    # The share of the time that the engine waited for a CPU, if other programs kept its host busy.
    busy_host: float | None = None

    def __post_init__(self) -> None:
        # Derived here, so that results which older versions stored are marked too.
        self.lower_bound = is_lower_bound(self.limited_by) or self.busy_host is not None
        self.noisy = is_noisy(self.spread)


class Workload(msgspec.Struct, frozen=True, omit_defaults=True):
    input_tokens: int
    output_tokens: int
    image: Image | None = None


class Setup(msgspec.Struct, kw_only=True):
    """What a load test measured, and how."""

    backend: str | None = None
    engine_version: str | None = None
    # The engine's host.
    host: str | None = None
    # The engine's flags that change performance, if its command line could be read.
    flags: dict[str, str] = {}
    # The limits that the engine stated.
    limits: dict[str, int] = {}
    # The load test's own options that differ from their defaults.
    options: dict[str, str] = {}


class Calibration(msgspec.Struct, kw_only=True):
    runs: list[Run] = []
    sustained: Sustained | None = None
    # Why there is no sustained load.
    error: str | None = None
    model: str | None = None
    workload: Workload | None = None
    time: float | None = None
    fingerprint: str | None = None
    stale: bool = False
    slo_ttft: float | None = None
    slo_tpot: float | None = None
    # What slowed the engine's GPUs while they were under this load.
    throttle_reasons: list[str] = []
    setup: Setup | None = None
    # None for an engine that generates no text.
    performance: PerformanceModel | None = None
    # The flags to change, which only the `calibrate` command fills in.
    advice: list[str] = []
