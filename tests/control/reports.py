"""Builds statuses and reports from the sidecar's own types, with the fields that it sends."""

import time

import msgspec

from agent import __version__
from agent.schema.calibration import Calibration, Run, Sustained, Workload
from agent.schema.capacity import Estimate, Mix
from agent.schema.hardware import Gpu
from agent.schema.health import Health, HealthState
from agent.schema.histogram import Latency
from agent.schema.problems import Fault, Problem
from agent.schema.report import REPORT_VERSION, Report
from agent.schema.status import Latencies, LiveStatus, Recent, Requests

PROMPT_TOKENS = 256
OUTPUT_TOKENS = 50


def report(sequence=1, finished=0, **fields):
    """A report, as the JSON document that a sidecar posts."""
    defaults = {
        "version": REPORT_VERSION,
        "worker": "worker",
        "epoch": "first",
        "time": time.time(),
        "status": serving(requests=Requests(finished=finished)),
    }
    return msgspec.to_builtins(Report(sequence=sequence, **(defaults | fields)))


def post_of(*reports, sent=None):
    """The body of a post, which was `sent` at this time by the worker's clock."""
    return {"reports": list(reports), "time": sent or time.time()}


def not_serving(**fields):
    """The status of a worker whose engine takes no requests, so that it has no recent traffic."""
    return LiveStatus(
        agent_version=__version__, estimate_note="The engine is not serving.", **fields
    )


def serving(rate=None, gpu=None, spread=None, **fields):
    """The status of a healthy worker. It is idle unless it is given `recent` or `last_minute`.

    With a `rate` in output tokens per second, it has a calibration and an estimate from that.
    """
    recent = fields.get("recent") or fields.get("last_minute") or traffic(0)
    defaults = {
        "agent_version": __version__,
        "backend": "vllm",
        "engine_version": "0.32",
        "model": "chat",
        "phase": "ready",
        "health": Health(HealthState.OK),
        "gpus": [Gpu(**{"name": "H100", "power_limit": 700, "pcie_width": 16, **(gpu or {})})],
        "calibration": rate and _calibration(rate, spread),
        "recent": recent,
        "last_minute": recent,
        "estimate": rate and _estimate(rate, recent),
    }
    status = LiveStatus(**(defaults | fields))
    if status.estimate is None:
        status.estimate_note = "The load has varied too little to estimate the capacity."
    return status


def _calibration(rate, spread):
    return Calibration(
        runs=[
            Run(concurrency=1, output_tokens_per_second=50),
            Run(concurrency=10, output_tokens_per_second=rate),
        ],
        sustained=Sustained(concurrency=10, output_tokens_per_second=rate, spread=spread),
        workload=Workload(PROMPT_TOKENS, OUTPUT_TOKENS),
        time=rate,
    )


def _estimate(rate, recent):
    mix = Mix(
        recent.mean_prompt_tokens or PROMPT_TOKENS, recent.mean_output_tokens or OUTPUT_TOKENS
    )
    return Estimate(requests_per_second=rate / mix.output_tokens, basis="calibration", workload=mix)


def latency(p95, count=100, **fields):
    mean = p95 / 2
    percentiles = {"p50": p95 / 4, "p90": p95, "p95": p95, "p99": 2 * p95}
    return Latency(count=count, sum=count * mean, mean=mean, **percentiles, **fields)


def traffic(rate, p95=1.0, seconds=60, **fields):
    """The value of `recent` or `last_minute`, with `rate` successful requests per second."""
    finished = int(rate * seconds)
    recent = {
        "requests_per_second": rate,
        "arrivals_per_second": rate,
        "output_tokens_per_second": rate * fields.get("mean_output_tokens", OUTPUT_TOKENS),
        "finished": finished,
        "failed": 0,
    }
    if finished:
        recent["latency"] = Latencies(ttft=latency(p95, finished))
        recent["mean_prompt_tokens"] = PROMPT_TOKENS
        recent["mean_output_tokens"] = OUTPUT_TOKENS
    return Recent(seconds, **(recent | fields))


OOM = not_serving(
    backend="vllm",
    engine_version="0.32",
    phase="failed",
    health=Health(HealthState.FAILED, "oom: CUDA out of memory"),
    failure=Fault("oom", "CUDA out of memory", "Lower it."),
)
FINDING = Problem("longer_prompts", "Prompts grew to 3,008 tokens.", "Cache them.")
DEGRADED = serving(
    health=Health(HealthState.DEGRADED, "first-token p95 is 1.7 s"),
    recent=traffic(2, 1.7),
    findings=[FINDING],
)
