"""What a calibration is asked to do, and what it reports while it runs."""

import msgspec

from agent.engines.api_key import ApiKey
from agent.engines.dialect import Description
from agent.engines.registry import DIALECTS
from agent.errors import UsageError
from agent.loadtest.workloads.samples import MAX_TOKENS
from agent.schema.calibration import Calibration, Image, Workload

_DEFAULT_WORKLOAD = Workload(input_tokens=256, output_tokens=64)
_IMAGE_WORKLOAD = Workload(input_tokens=16, output_tokens=0, image=Image())
# Prompts are sized by estimate, so the defaults stay clear of the engine's limits.
_HEADROOM = 0.85


class Options(msgspec.Struct, kw_only=True):
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    seed: int = 0
    slo_ttft: float | None = None
    slo_tpot: float | None = None
    budget: float = 90.0
    max_concurrency: int | None = None
    expect_tokens_per_second: float | None = None


class Plan(msgspec.Struct):
    url: str
    api_key: ApiKey | None
    engine: Description
    options: Options
    # Seconds of silence after each level, in which a reader of the log can count exactly.
    pause: float = 0.0
    # Whether the engine's certificate is checked.
    verify: bool = True


class Sent(msgspec.Struct, tag=True):
    """Written before a request leaves, so the engine's log can never be ahead of it."""


class Succeeded(msgspec.Struct, tag=True):
    pass


class Done(msgspec.Struct, tag=True):
    result: Calibration


Progress = Sent | Succeeded | Done


def why_untestable(engine: Description) -> str | None:
    if engine.role not in ("prefill", "decode"):
        return None
    return (
        f"This is a {engine.role}-only node, which cannot serve a request alone, so it is not "
        "load-tested. Test the deployment through its router."
    )


def size_workload(engine: Description, options: Options) -> Workload:
    """The same for every engine that has room, so that twins can be compared."""
    if DIALECTS[engine.backend].makes_images:
        return _IMAGE_WORKLOAD
    if reason := why_untestable(engine):
        raise UsageError(reason)
    if engine.needs_model and not options.model:
        raise UsageError("The engine has no model loaded. Name one with --model.")
    default = _DEFAULT_WORKLOAD
    context = engine.context_tokens or MAX_TOKENS
    longest_input = engine.input_tokens or context
    output = options.output_tokens or max(1, min(default.output_tokens, context // 5))
    output = 0 if engine.role == "embedding" else output
    room = int(min(context - output, longest_input) * _HEADROOM)
    prompt = options.input_tokens or max(1, min(default.input_tokens, room))
    if prompt + output > context or prompt > longest_input:
        raise UsageError(
            f"A prompt of {prompt:,} tokens and a reply of {output:,} do not fit the limits of "
            f"{longest_input:,} for the prompt and {context:,} in total. "
            "Lower --input-tokens or --output-tokens."
        )
    return Workload(prompt, output)


def shortfall(result: Calibration, options: Options) -> str | None:
    """Why the result misses the throughput that was asked for, if it does."""
    expected, held = options.expect_tokens_per_second, result.sustained
    rate = held and held.output_tokens_per_second
    if expected is None or not rate or rate >= expected:
        return None
    return f"The engine sustains {rate:g} output tokens/s, below the expected {expected:g}."
