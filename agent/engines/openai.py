"""The OpenAI API, which most engines speak."""

from agent.engines.dialect import (
    Chunk,
    Description,
    Dialect,
    Getter,
    Json,
    Route,
    count_in,
    text_in,
)

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


def first_model(get: Getter) -> Json | None:
    models = (get("/v1/models") or {}).get("data")
    return models[0] if isinstance(models, list) and models else None


def _describe(get: Getter) -> Description | None:
    model = first_model(get)
    if model is None:
        return None
    return Description(
        backend="openai",
        model=text_in(model, "id"),
        context_tokens=count_in(model, "max_model_len"),
    )


def _options(model: str | None, output_tokens: int) -> Json:
    return {
        "model": model,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _completion(model: str | None, prompt: str, output_tokens: int) -> Json:
    return {"prompt": prompt, **_options(model, output_tokens)}


def _chat(model: str | None, prompt: str, output_tokens: int) -> Json:
    return {"messages": [{"role": "user", "content": prompt}], **_options(model, output_tokens)}


def _read_event(event: Json) -> Chunk:
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    return Chunk(
        # A chat stream opens with the role alone, before any token exists.
        has_output=bool(choice.get("text")) or any(delta.get(name) for name in _OUTPUT_FIELDS),
        is_last=bool(choice.get("finish_reason")),
        failed=bool(event.get("error")) or choice.get("finish_reason") in ("error", "abort"),
        prompt_tokens=count_in(event, "usage", "prompt_tokens"),
        output_tokens=count_in(event, "usage", "completion_tokens"),
    )


ROUTES = (
    Route("/v1/completions", _completion, _read_event),
    Route("/v1/chat/completions", _chat, _read_event),
)
DIALECT = Dialect(_describe, ROUTES, health_path="/v1/models")
