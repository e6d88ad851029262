"""What every engine's API must provide."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from agent.core.scraped import Scrape

Json = dict[str, Any]


class Routes(Protocol):
    """An engine's GET routes. Each method gives None for a route that it does not have."""

    def json(self, path: str) -> Any: ...

    def text(self, path: str) -> str | None: ...


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine says of itself."""

    backend: str
    model: str | None = None
    version: str | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    concurrency: int | None = None
    kv_tokens: int | None = None
    # It loads the model that a request names, and has none now.
    needs_model: bool = False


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
    describe: Callable[[Routes], Description | None]
    # In order of preference.
    routes: tuple[Route, ...]
    scrape: Callable[[Routes], Scrape | None] = lambda _: None
    health_path: str = "/health"
    # Beside any 5xx. Other refusals come from a live server.
    unhealthy_statuses: tuple[int, ...] = ()
    # A health route that generates a token is slow, and is asked less often.
    health_timeout: float = 3.0
    least_health_interval: float = 0.0
    # With this in its command line or environment, it sleeps when idle, and a scrape wakes it.
    sleep_settings: tuple[str, ...] = ()


def count_in(document: object, *keys: str) -> int | None:
    value = _walk(document, keys)
    if isinstance(value, str) and value.isdecimal():  # protobuf's JSON quotes 64-bit numbers
        value = int(value[:18])
    return value if type(value) is int and 0 <= value < 2**62 else None


def text_in(document: object, *keys: str) -> str | None:
    value = _walk(document, keys)
    return value if isinstance(value, str) and value else None


def list_in(document: object, *keys: str) -> list[Any]:
    value = _walk(document, keys)
    return value if isinstance(value, list) else []


def _walk(document: object, keys: tuple[str, ...]) -> object:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document
