"""vLLM's API."""

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Getter, count_in, text_in


def _describe(get: Getter) -> Description | None:
    model = openai.first_model(get)
    if text_in(model, "owned_by") != "vllm":
        return None
    return Description(
        backend="vllm",
        model=text_in(model, "id"),
        version=text_in(get("/version"), "version"),
        context_tokens=count_in(model, "max_model_len"),
    )


DIALECT = Dialect(
    _describe, openai.ROUTES, ("vllm:num_requests_running", "vllm:num_requests_waiting")
)
