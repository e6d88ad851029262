"""A request and its reply in a form common to all engines, and the routes that translate it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from agent.engines.fields import Json
from agent.schema.calibration import Image

Api = Literal["completions", "chat", "native", "grpc", "embeddings"]
# What an engine makes, which is the unit of its throughput.
Product = Literal["tokens", "images", "embeddings"]
# A reply that is not streamed is read as one event, with its HTTP headers under this key.
HEADERS = "http_headers"
_KINDS_BY_STATUS = {408: "timeout", 429: "overloaded", 503: "overloaded", 504: "timeout"}


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    stream: bool = True
    temperature: float = 0.0
    top_p: float | None = None
    ignore_eos: bool = True
    image: Image = Image()


class Ask(msgspec.Struct):
    model: str | None
    # Each has a role and a content.
    messages: list[dict[str, str]]
    output_tokens: int
    sampling: Sampling = Sampling()
    # A JSON schema that the reply must follow.
    schema: Json | None = None
    # The context length with which the model is loaded, for an engine that must be told.
    context_tokens: int | None = None

    @property
    def prompt(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


class Chunk(msgspec.Struct, kw_only=True, gc=False):
    """One event of a reply. Its counts run from the reply's start."""

    text: str = ""
    has_output: bool = False
    is_last: bool = False
    # The kind of a failure.
    error: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # The engine's own figures for the request; times are in seconds.
    timings: dict[str, float] | None = None


class Route(NamedTuple):
    """A way to generate over HTTP."""

    api: Api
    path: str
    body: Callable[[Ask], Json]
    read_event: Callable[[Json], Chunk]
    unstreamed_path: str | None = None
    # It applies the model's chat template to the messages.
    takes_turns: bool = False
    makes_images: bool = False

    @property
    def product(self) -> Product:
        if self.makes_images:
            return "images"
        return "embeddings" if self.api == "embeddings" else "tokens"


def user_says(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def kind_of_status(status: int) -> str:
    fallback = "invalid_request" if 400 <= status < 500 else "server_error"
    return _KINDS_BY_STATUS.get(status, fallback)


def without_nulls(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
