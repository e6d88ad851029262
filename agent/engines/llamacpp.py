"""llama-server's API."""

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Getter, count_in, text_in


def _describe(get: Getter) -> Description | None:
    props = get("/props")
    slots = count_in(props, "total_slots")
    if slots is None:
        return None
    return Description(
        backend="llamacpp",
        model=text_in(openai.first_model(get), "id"),
        version=text_in(props, "build_info"),
        context_tokens=count_in(props, "default_generation_settings", "n_ctx"),
        concurrency=slots,
    )


DIALECT = Dialect(
    _describe, openai.ROUTES, ("llamacpp:requests_processing", "llamacpp:requests_deferred")
)
