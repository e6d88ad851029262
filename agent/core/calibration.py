"""A calibration's result, as it is printed, cached and reported."""

import msgspec

from agent.core.histogram import Latency


class Run(msgspec.Struct, kw_only=True):
    """One level of load. Rates and latencies cover its successful requests."""

    concurrency: int | None = None
    rate: float | None = None
    succeeded: int = 0
    failed: int = 0
    errors: dict[str, int] = {}
    duration: float | None = None
    requests_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None
    goodput: float | None = None
    client_bound: bool = False
    ttft: Latency | None = None
    tpot: Latency | None = None
    itl: Latency | None = None
    e2e: Latency | None = None


class Sustained(msgspec.Struct):
    concurrency: int
    output_tokens_per_second: float
    limited_by: str


class Workload(msgspec.Struct):
    input_tokens: int
    output_tokens: int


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
