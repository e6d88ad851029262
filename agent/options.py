"""How an option is declared, and the checks and options that several commands share.

An option is an annotation on the field or parameter that receives its value, whose type and
default it takes. `agent.cli.options.parsing` derives the flag, the environment variable and the
TOML key from it, so the sidecar can import its settings without the command line's libraries.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from agent.engines.catalog import ENGINES
from agent.errors import UsageError


class Option(msgspec.Struct, frozen=True):
    help: str
    metavar: str | None = None
    # Returns the value to keep, or raises a ValueError that says what the value must be.
    check: Callable[[Any], object] | None = None
    # The default in words, where its value does not say what happens.
    default: str | None = None
    # The option's name and type on the command line, where they differ from the field's.
    name: str | None = None
    given_as: object = None
    min: float | None = None
    max: float | None = None
    any_case: bool = False
    # Whether a file that exists but cannot be read is refused at once.
    readable: bool = False


class Argument(Option, frozen=True):
    """A value that is given by its position."""


class Group(msgspec.Struct, frozen=True):
    """Marks a struct that is built from several options."""

    # The options' title in the help.
    heading: str | None = None
    # A function that declares the options and returns the struct, if its fields declare none.
    reader: Callable[..., object] | None = None


def positive(value: float) -> float:
    if not 0 < value < 1e9:
        raise ValueError("it must be a number above 0.")
    return value


def not_negative(value: float) -> float:
    if not 0 <= value < 1e9:
        raise ValueError("it must be a number, 0 or above.")
    return value


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def http_url(text: str) -> str:
    # The text is not repeated in an error, since it may hold a password.
    if not is_http_url(text) or urlsplit(text).query or urlsplit(text).fragment:
        raise ValueError("it must be a URL such as http://127.0.0.1:8000.")
    if "@" in urlsplit(text).netloc:
        raise ValueError("it must hold no password. Secrets come from the environment.")
    return text.rstrip("/")


def engine_api(text: str) -> str:
    # OpenAI clients are given the address with /v1, so people paste that.
    return http_url(text).removesuffix("/v1")


def _certificates(path: str) -> str:
    import ssl

    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise ValueError(f"{path} must be a readable file of PEM certificates.") from error
    absolute = str(Path(path).absolute())
    # Connections to the engine, also those of child processes, find it here.
    os.environ["ENGINEWATCH_CA_FILE"] = absolute
    return absolute


def _backend(name: str) -> str | None:
    known = ("auto", *ENGINES)
    if name.lower() not in known:
        raise UsageError(f"--backend '{name}' is unknown. Choose one of {', '.join(known)}.")
    return None if name.lower() == "auto" else name.lower()


def seconds(help: str, check: Callable[[float], float] = positive) -> Option:
    return Option(help, "SECONDS", check)


def file(help: str) -> Option:
    return Option(help, "FILE", readable=True)


def url(help: str, default: str | None = None) -> Option:
    return Option(help, "URL", http_url, default)


RULES_HELP = "A TOML file of your own fault and advice rules, which are tried first."
_BACKEND_HELP = f"The engine: {', '.join(ENGINES)}, or auto to detect it."

Backend = Annotated[str | None, Option(_BACKEND_HELP, "NAME", _backend, default="auto")]
CaFile = Annotated[
    str | None,
    Option("A PEM file of CA certificates for the server and the engine.", "FILE", _certificates),
]
Json = Annotated[bool, Option("Print one JSON document and nothing else.")]
