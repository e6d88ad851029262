"""A calibration's result, as it is printed, cached and reported."""

import msgspec

from agent.core.histogram import Latency


class Image(msgspec.Struct, frozen=True):
    width: int = 512
    height: int = 512
    steps: int = 20


class Throughput(msgspec.Struct, kw_only=True):
    """An engine makes text or images, and has a rate in that unit alone."""

    output_tokens_per_second: float | None = None
    images_per_second: float | None = None

    @property
    def throughput(self) -> float | None:
        return self.images_per_second or self.output_tokens_per_second

    @property
    def unit(self) -> str:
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
    limited_by: str = ""
    # The throughput each time that this load was measured. The rate above is their median.
    repeats: list[float] = []
    # Their standard deviation over their mean.
    spread: float | None = None
    prompt_tokens_per_second: float | None = None


class Workload(msgspec.Struct, frozen=True, omit_defaults=True):
    input_tokens: int
    output_tokens: int
    image: Image | None = None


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
