"""What every engine's API must provide."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from agent.engines.fields import list_in
from agent.engines.generation import Route
from agent.schema.scrape import Scrape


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
    # The most tokens in one step.
    prefill_tokens: int | None = None
    # embedding, prefill, decode or router. None is an engine that generates whole replies.
    role: str | None = None
    # Each loaded model and its context length, if a request with another length would reload it.
    loaded_contexts: tuple[tuple[str, int], ...] = ()


class Tokenize(NamedTuple):
    path: str
    # The body's key for the text.
    key: str


class Dialect(NamedTuple):
    # None if the server is not this engine.
    describe: Callable[[Routes], Description | None]
    # In order of preference.
    routes: tuple[Route, ...]
    scrape: Callable[[Routes], Scrape | None] = lambda _: None
    # For an engine that is watched without its log, if that takes more from its metrics.
    scrape_all: Callable[[Routes], Scrape | None] | None = None
    # For when the connections show its queue, if its metrics have a side effect.
    scrape_lightly: Callable[[Routes], Scrape | None] | None = None
    # For a server that only passes requests on to a process for each model.
    scrape_router: Callable[[Routes], Scrape | None] | None = None
    health_path: str = "/health"
    # Beside any 5xx. Other refusals come from a live server.
    unhealthy_statuses: tuple[int, ...] = ()
    # A health route that generates a token is slow, and is asked less often.
    health_timeout: float = 3.0
    least_health_interval: float = 0.0
    # With this in its command line or environment, it sleeps when idle, and a scrape wakes it.
    sleep_settings: tuple[str, ...] = ()
    # The titles of child processes that it cannot serve without, and whose death it is slow to log.
    worker_titles: tuple[str, ...] = ()
    tokenize: Tokenize | None = None
    # The paths that start and stop its profiler.
    profiler: tuple[str, str] | None = None
    # The engine's flag for the key that its profiler takes.
    profiler_key_flag: str = "--api-key"
    # If not, it may close a kept connection without warning, which would read as a failure.
    keeps_connections: bool = True
    # For how many seconds its gauges may still show a request that has ended.
    gauge_lag: float = 2.0

    @property
    def makes_images(self) -> bool:
        return self.routes[0].makes_images


def tokens_in(reply: object) -> list[Any]:
    """Of any engine's answer to `Tokenize`."""
    return list_in(reply) or list_in(reply, "tokens") or list_in(reply, "token_ids")
