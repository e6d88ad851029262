"""`--config FILE`: a TOML file whose keys are the command's options."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from agent import secrets
from agent.errors import UsageError
from agent.tail.text import read_text

_SECRETS = (secrets.TOKEN, secrets.ADMIN_TOKEN, secrets.READ_TOKEN, secrets.ENGINE_API_KEY)
_MAX_SIZE = 1024 * 1024
_SWEEPS = ("concurrency", "rate", "time_scale")


def _load(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    try:
        table = tomllib.loads(read_text(path, _MAX_SIZE))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    options = {
        str(option.name): option.multiple
        for option in context.command.params
        if option.param_type_name == "option" and option.name != "config"
    }
    defaults = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in options:
            raise UsageError(f"{path}: {_unknown(key, name, list(options))}")
        if name in defaults:
            raise UsageError(f"{path}: '{key}' is given twice. Keep one spelling.")
        if isinstance(value, list) and name in _SWEEPS:
            value = ",".join(map(str, value))
        if isinstance(value, list | dict) and not options[name]:
            raise UsageError(f"{path}: '{key}' takes one value, not a list or a table.")
        # As text, so that a value is checked just as a flag's would be.
        defaults[name] = _as_list(value) if options[name] else _as_text(value)
    context.default_map = defaults
    return path


def _unknown(key: str, name: str, options: list[str]) -> str:
    if (variable := f"ENGINEWATCH_{name.upper()}") in _SECRETS:
        return f"'{key}' is a secret. Set {variable} or {variable}_FILE instead."
    close = difflib.get_close_matches(name.lower(), options, n=1)
    fix = (
        f"Did you mean '{close[0].replace('_', '-')}'?" if close else "See --help for the options."
    )
    return f"the key '{key}' is unknown. {fix}"


def _as_list(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={_as_text(each)}" for key, each in value.items()]
    return [_as_text(each) for each in (value if isinstance(value, list) else [value])]


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        callback=_load,
        is_eager=True,
        help="A TOML file of options. Flags and environment variables take precedence over it.",
    ),
]
