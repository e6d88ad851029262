"""Options that several commands share, and the checks on their values."""

import math
import os
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from agent.engines.catalog import ENGINES
from agent.errors import UsageError

BACKEND_NAMES = tuple(ENGINES)
CALIBRATION_PANEL = "Load test"


def named_backend(name: str, also: tuple[str, ...] = ()) -> str | None:
    """None stands for auto."""
    known = ("auto", *BACKEND_NAMES, *also)
    if name.lower() not in known:
        raise UsageError(f"--backend '{name}' is unknown. Choose one of {', '.join(known)}.")
    return None if name.lower() == "auto" else name.lower()


def positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 < value < 1e9):
        raise typer.BadParameter("it must be a number above 0.")
    return value


def not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1e9:
        raise typer.BadParameter("it must be a number, 0 or above.")
    return value


def http_url(value: str | None) -> str | None:
    if value is None:
        return None
    try:
        parts = urlsplit(value)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # The value is not repeated: it may hold a password.
    if not valid or parts.query or parts.fragment:
        raise typer.BadParameter("it must be a URL such as http://127.0.0.1:8000.")
    if "@" in parts.netloc:
        raise typer.BadParameter("it must hold no password. Secrets come from the environment.")
    return value.rstrip("/")


def engine_api(value: str | None) -> str | None:
    # OpenAI clients are given the address with /v1, so people paste that.
    url = http_url(value)
    return url and url.removesuffix("/v1")


def engine_url(value: str | None) -> str | None:
    return value if value == "none" else engine_api(value)


def _certificates(path: str | None) -> str | None:
    if path is None:
        return None
    import ssl

    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise typer.BadParameter(f"{path} must be a readable file of PEM certificates.") from error
    # Connections to the engine, also those of child processes, find it here.
    os.environ["ENGINEWATCH_CA_FILE"] = absolute = str(Path(path).absolute())
    return absolute


def _calibration(metavar: str, text: str, *, above_zero: bool = True) -> object:
    callback = positive if above_zero else None
    return typer.Option(
        metavar=metavar, help=text, callback=callback, rich_help_panel=CALIBRATION_PANEL
    )


Backend = Annotated[
    str,
    typer.Option(
        metavar="NAME", help=f"The engine: {', '.join(BACKEND_NAMES)}, or auto to detect it."
    ),
]
Rules = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        readable=False,
        help="A TOML file of your own fault and advice rules, which are tried first. Repeatable.",
    ),
]
AnyBackend = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help=f"The engine: {', '.join(BACKEND_NAMES)}, openai for any compatible server, "
        "or auto to detect it.",
    ),
]
EngineApi = Annotated[
    str, typer.Option(metavar="URL", callback=engine_api, help="The engine's address.")
]
CaFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        callback=_certificates,
        help="A PEM file with the CA certificates for the control server and the engine.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Model = Annotated[
    str | None,
    _calibration("NAME", "The model to ask for. Default: the engine's first.", above_zero=False),
]
InputTokens = Annotated[
    int | None,
    _calibration("N", "Prompt length in tokens. Default: 256, or less in a small context."),
]
OutputTokens = Annotated[
    int | None,
    _calibration("N", "Reply length in tokens. Default: 64, or less in a small context."),
]
Seed = Annotated[int, _calibration("N", "The random seed for the prompts.", above_zero=False)]
SloTtft = Annotated[
    float | None, _calibration("SECONDS", "The limit on the p95 of the time to first token.")
]
SloTpot = Annotated[
    float | None, _calibration("SECONDS", "The limit on the p95 of the time per output token.")
]
Budget = Annotated[float, _calibration("SECONDS", "The time limit for a calibration.")]
MaxConcurrency = Annotated[
    int | None, _calibration("N", "The highest concurrency to try. Default: 256.")
]
ExpectTokensPerSecond = Annotated[
    float | None, _calibration("N", "The lowest acceptable number of output tokens per second.")
]
