"""Ollama's API. It has no metrics, and cannot be told to ignore an end of sequence."""

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Routes, count_in, list_in, text_in


def _describe(engine: Routes) -> Description | None:
    version = text_in(engine.json("/api/version"), "version")
    if version is None:
        return None
    loaded = next(iter(list_in(engine.json("/api/ps"), "models")), None)
    return Description(
        backend="ollama",
        # Never just one that is on disk: a test of that would load it, and may evict another.
        model=text_in(loaded, "name"),
        version=version,
        needs_model=loaded is None,
        context_tokens=count_in(loaded, "context_length"),
    )


DIALECT = Dialect(_describe, openai.ROUTES, health_path="/api/version")
