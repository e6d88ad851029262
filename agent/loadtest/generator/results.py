"""What `bench` reports: a calibration's figures for each run, and more."""

import math

import msgspec

from agent.schema.calibration import Run, Setup
from agent.schema.histogram import Latency


class Distribution(Latency, kw_only=True):
    p25: float
    p75: float
    min: float
    max: float
    stddev: float


class Level(msgspec.Struct, kw_only=True):
    """One run's load. Exactly one field is set."""

    concurrency: int | None = None
    rate: float | None = None
    time_scale: float | None = None


class BenchRun(Run, kw_only=True):
    time_scale: float | None = None
    # From the first measured send to the last end. `duration` leaves out ramp and drain.
    wall_time: float | None = None
    most_open: int | None = None
    prompt_tokens: Distribution | None = None
    output_tokens: Distribution | None = None
    ttft: Distribution | None = None
    tpot: Distribution | None = None
    e2e: Distribution | None = None
    cached_tokens: int | None = None
    # "engine" or "tokenizer".
    tokens_counted_by: str | None = None
    # Generated tokens over those that were asked for.
    output_ratio: float | None = None
    # A whole request's time over its output tokens.
    time_per_token: Distribution | None = None
    engine_timings: dict[str, Distribution] = {}
    send_delay: Distribution | None = None
    # The share of all measured requests that succeeded within the latency limits.
    goodput_ratio: float | None = None
    # The standard error of each mean latency, as a share of it.
    noise: dict[str, float] = {}
    client_cpu: float | None = None
    processes: int = 1
    gpus: int | None = None
    # Each rate over `gpus`.
    per_gpu: dict[str, float] | None = None


class BenchResult(msgspec.Struct, kw_only=True):
    backend: str
    engine_version: str | None = None
    model: str | None = None
    runs: list[BenchRun] = []
    interrupted: bool = False
    # Why it ended early, if not by Ctrl-C.
    error: str | None = None
    setup: Setup | None = None
    # Unix time at the start.
    time: float | None = None


def title_of(load: Level | BenchRun) -> str:
    if load.concurrency:
        return f"concurrency {load.concurrency}"
    if load.time_scale:
        return f"trace x{load.time_scale:g}"
    return f"{load.rate:g}/s" if load.rate and load.rate < math.inf else "one burst"
