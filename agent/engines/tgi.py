"""TGI's own API, which every version has. It cannot be told to ignore an end of sequence."""

from agent.engines.dialect import (
    Chunk,
    Description,
    Dialect,
    Json,
    Route,
    Routes,
    count_in,
    text_in,
)
from agent.engines.prometheus import Metrics


def _describe(engine: Routes) -> Description | None:
    info = engine.json("/info")
    context = count_in(info, "max_total_tokens")
    if context is None:
        return None
    return Description(
        backend="tgi",
        model=text_in(info, "model_id"),
        version=text_in(info, "version"),
        context_tokens=context,
        input_tokens=count_in(info, "max_input_tokens") or count_in(info, "max_input_length"),
        concurrency=count_in(info, "max_concurrent_requests"),
        kv_tokens=count_in(info, "max_batch_total_tokens"),
    )


def _body(model: str | None, prompt: str, output_tokens: int) -> Json:
    return {"inputs": prompt, "parameters": {"max_new_tokens": output_tokens, "details": True}}


def _read_event(event: Json) -> Chunk:
    return Chunk(
        has_output="token" in event,
        is_last=event.get("generated_text") is not None,
        failed="error" in event,
        prompt_tokens=count_in(event, "details", "input_length"),
        output_tokens=count_in(event, "details", "generated_tokens"),
    )


_METRICS = Metrics(
    "tgi",
    running=("batch_current_size",),
    waiting=("queue_size",),
    # TGI counts a prompt when it admits the request, so this includes some that later fail.
    tokens={"prompt_tokens": ("request_input_length_sum",)},
    progress=("batch_inference_success", "batch_inference_count", "request_success"),
    served=("request_success",),
)
DIALECT = Dialect(_describe, (Route("/generate_stream", _body, _read_event),), _METRICS.scrape)
