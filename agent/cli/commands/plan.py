"""The `plan` command."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from agent.analysis.capacity.prediction import predict
from agent.cli.saved_results import as_type, read_document
from agent.cli.views import output
from agent.errors import CommandError, UsageError
from agent.loadtest.calibrate.plan import SloTpot, SloTtft
from agent.options import Argument, Json, Option, not_negative, positive, seconds
from agent.render.units import number
from agent.schema.calibration import Calibration
from agent.schema.capacity import Estimate, Mix, PerformanceModel, Slo

_LIMITS = {
    "prefill": "the time that prompts take to compute",
    "decode": "the time that replies take to generate",
    "engine_concurrency": "the number of requests that the engine runs at once",
    "kv_tokens": "the size of the KV cache",
}


class Sizing(msgspec.Struct, kw_only=True):
    requests_per_second_per_worker: float | None = None
    low: float
    high: float | None = None
    limited_by: str | None = None
    workers_needed: int | None = None
    # If each worker sustains only `low`.
    workers_needed_at_most: int | None = None
    # Why `workers_needed` is unknown.
    note: str | None = None


class _Status(msgspec.Struct):
    estimate: Estimate | None = None
    calibration: Calibration | None = None


def plan(
    result: Annotated[
        Path, Argument("What calibrate --json or status --json printed.", "RESULT.json")
    ],
    input_tokens: Annotated[int, Option("The mean prompt length in tokens.", "N", positive)],
    output_tokens: Annotated[int, Option("The mean reply length in tokens.", "N", positive)],
    rate: Annotated[float, Option("Requests per second, for all workers together.", "R", positive)],
    cache_hit_ratio: Annotated[
        float, Option("The share of prompt tokens from the prefix cache.", "R", not_negative, max=1)
    ] = 0.0,
    slo_ttft: SloTtft = None,
    slo_tpot: SloTpot = None,
    slo_e2e: Annotated[
        float | None, seconds("The limit on the p95 of the end-to-end time.")
    ] = None,
    json: Json = False,
) -> None:
    """Example: enginewatch plan result.json --input-tokens 2000 --output-tokens 200 --rate 30"""
    mix = Mix(input_tokens, output_tokens, cache_hit_ratio * input_tokens)
    sizing = size_fleet(_read_model(result), mix, rate, Slo(slo_ttft, slo_tpot, slo_e2e))
    if json:
        output.print_json(sizing)
    elif sizing.workers_needed:
        limit = _LIMITS.get(str(sizing.limited_by), f"--slo-{sizing.limited_by}")
        print(
            f"One worker sustains {number(sizing.requests_per_second_per_worker)} requests/s "
            f"({number(sizing.low)} to {number(sizing.high)}), limited by {limit}.\n"
            f"Workers needed for {rate:g} requests/s: {sizing.workers_needed:,}. At the low end of "
            f"that range: {number(sizing.workers_needed_at_most)}."
        )
    if sizing.note:
        raise CommandError(sizing.note)


def size_fleet(model: PerformanceModel, mix: Mix, rate: float, slo: Slo) -> Sizing:
    length = mix.input_tokens + mix.output_tokens
    for limit, name in ((model.context_tokens, "context length"), (model.kv_tokens, "KV cache")):
        if limit and length > limit:
            raise UsageError(
                f"A request of {length:,.0f} tokens does not fit the engine's {name} of {limit:,}."
            )
    if (found := predict(model, mix, slo)) is None:
        raise UsageError("The performance model in this file has impossible figures.")
    sizing = Sizing(low=found.low)
    sizing.workers_needed_at_most = math.ceil(rate / found.low) if found.low else None
    if not found.is_reliable:
        sizing.note = (
            "The measurements say too little about this workload. One worker sustains at least "
            f"{number(found.low)} requests/s. Calibrate with a larger --budget for an estimate."
        )
        return sizing
    sizing.requests_per_second_per_worker = found.requests_per_second
    sizing.high, sizing.limited_by = found.high, found.limited_by
    if found.requests_per_second:
        sizing.workers_needed = math.ceil(rate / found.requests_per_second)
    else:
        sizing.note = (
            f"Even a single request is expected to miss --slo-{found.limited_by}, "
            "so more workers would not help."
        )
    return sizing


def _read_model(path: Path) -> PerformanceModel:
    document = read_document(path)
    if "sustained" in document:
        status = _Status(calibration=as_type(path, document, Calibration))
    elif "phase" in document:
        status = as_type(path, document, _Status)
    else:
        raise UsageError(f"{path} is not the output of calibrate --json or status --json.")
    if status.estimate and status.estimate.model:
        return status.estimate.model
    if (result := status.calibration) and result.performance and not result.stale:
        return result.performance
    raise UsageError(
        f"{path} has no performance model. It needs a successful calibration of a text-generation "
        "engine, or a status with an estimate."
    )
