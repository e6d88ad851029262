"""The OpenAI API, which most engines speak."""

from agent.engines.dialect import (
    Chunk,
    Description,
    Dialect,
    Json,
    Route,
    Routes,
    count_in,
    list_in,
    text_in,
)

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


def first_model(engine: Routes) -> Json | None:
    return next(iter(list_in(engine.json("/v1/models"), "data")), None)


def describe(
    engine: Routes, backend: str = "openai", owner: str | None = None
) -> Description | None:
    """With `owner`, only if the server names it as its model's."""
    model = first_model(engine)
    if model is None or (owner and text_in(model, "owned_by") != owner):
        return None
    return Description(
        backend=backend,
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


CHAT = Route("/v1/chat/completions", _chat, _read_event)
ROUTES = (Route("/v1/completions", _completion, _read_event), CHAT)
DIALECT = Dialect(describe, ROUTES, health_path="/v1/models")
