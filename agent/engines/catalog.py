"""The list of engines."""

from parsers.registry import BACKENDS as ENGINES
from parsers.registry import GENERIC, OPENAI
from parsers.registry import Backend as EngineSpec

__all__ = ["ENGINES", "GENERIC", "OPENAI", "EngineSpec", "engine_title"]


def engine_title(name: str | None, version: str | None = None) -> str | None:
    """Return the engine's name as people write it, such as "vLLM 0.10.2"."""
    title = ENGINES[name].title if name in ENGINES else name
    return " ".join(filter(None, (title, version))) or None
