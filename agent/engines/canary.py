"""A one-token request, which shows whether an engine that looks idle can still generate."""

from datetime import UTC, datetime
from typing import NamedTuple

import orjson

from agent.engines.client import EngineClient
from agent.engines.dialect import Description
from agent.engines.fields import Json, count_in, list_in, text_in
from agent.engines.generation import Ask, Chunk, Route, Sampling, user_says
from agent.engines.openai import EMBEDDINGS
from agent.engines.registry import DIALECTS

_NO_SUCH_ROUTE = (404, 405, 501)
# With less time left, Ollama may unload the model before the request arrives.
_MIN_KEEP_ALIVE = 10.0


class Answer(NamedTuple):
    status: int
    path: str
    embeds: bool
    # What the body holds.
    chunk: Chunk

    @property
    def is_served(self) -> bool:
        return self.status == 200 and not self.chunk.error

    @property
    def has_result(self) -> bool:
        return self.is_served and (self.chunk.has_output or self.chunk.is_last)

    @property
    def is_refusal(self) -> bool:
        """The engine does not take such a request, or has no room. That is no sign of a hang."""
        return 400 <= self.status < 500 or self.status in _NO_SUCH_ROUTE


def send_canary(client: EngineClient, engine: Description, timeout: float) -> Answer | None:
    """None if none was sent, because it could have loaded a model or woken the engine."""
    ask = Ask(engine.model, [user_says("Hello")], 1, Sampling(stream=False, ignore_eos=False))
    routes, extra = DIALECTS[engine.backend].routes, Json()
    embeds = engine.role == "embedding"
    if engine.backend == "ollama":
        if (loaded := _ollama_as_loaded(client, engine)) is None:
            return None
        routes, extra = routes[-1:] if embeds else routes[:1], loaded
    elif engine.backend == "llamacpp":
        props = client.json("/props")
        if not isinstance(props, dict) or props.get("is_sleeping") or props.get("role") == "router":
            return None
    elif engine.backend in ("openai", "generic") and _may_load_on_demand(client):
        return None
    if engine.backend != "ollama":
        routes = (EMBEDDINGS,) if embeds else (*routes, EMBEDDINGS)
    for route in routes:
        path = route.unstreamed_path or route.path
        status, reply = client.post(path, route.body(ask) | extra, timeout)
        if status not in _NO_SUCH_ROUTE:
            break
    return Answer(status, path, embeds or route is EMBEDDINGS, _read(route, reply))


def _read(route: Route, body: bytes) -> Chunk:
    try:
        return route.read_event(orjson.loads(body))
    except (ValueError, AttributeError, LookupError, TypeError):
        return Chunk()


def _may_load_on_demand(client: EngineClient) -> bool:
    return len(list_in(client.json("/v1/models"), "data")) > 1


def _ollama_as_loaded(client: EngineClient, engine: Description) -> Json | None:
    """Another context length would reload the model, and the default keep_alive would pin it."""
    loaded = next(iter(list_in(client.json("/api/ps"), "models")), None)
    context = count_in(loaded, "context_length") or engine.context_tokens
    try:
        expires = datetime.fromisoformat(text_in(loaded, "expires_at") or "")
        left = (expires - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return None
    if context is None or left < _MIN_KEEP_ALIVE:
        return None
    options = {"num_predict": 1, "num_ctx": context}
    keep_alive = -1 if left > 1e8 else int(left)
    return {"model": text_in(loaded, "name"), "keep_alive": keep_alive, "options": options}
