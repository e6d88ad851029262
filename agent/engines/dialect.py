"""What every engine's API must provide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]
# The JSON object at a path, or None if the engine has no such route.
Getter = Callable[[str], Json | None]


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine says of itself."""

    backend: str
    model: str | None = None
    version: str | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    concurrency: int | None = None
    kv_tokens: int | None = None


class Chunk(msgspec.Struct, kw_only=True):
    """One event of a streamed reply."""

    has_output: bool = False
    is_last: bool = False
    failed: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class Route(NamedTuple):
    """A way to generate."""

    path: str
    # From the model, the prompt and the number of tokens to generate.
    body: Callable[[str | None, str, int], Json]
    read_event: Callable[[Json], Chunk]


class Dialect(NamedTuple):
    # None if the server is not this engine.
    describe: Callable[[Getter], Description | None]
    # In order of preference.
    routes: tuple[Route, ...]
    # The gauges of /metrics that add up to the requests that are open.
    open_request_gauges: tuple[str, ...] = ()
    health_path: str = "/health"


def count_in(document: object, *keys: str) -> int | None:
    value = _walk(document, keys)
    return value if type(value) is int and value >= 0 else None


def text_in(document: object, *keys: str) -> str | None:
    value = _walk(document, keys)
    return value if isinstance(value, str) and value else None


def _walk(document: object, keys: tuple[str, ...]) -> object:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document
