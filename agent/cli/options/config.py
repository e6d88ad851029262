"""`--config FILE`: a TOML file whose keys are the command's options."""

import difflib
import tomllib
from pathlib import Path

import typer

from agent import secrets
from agent.errors import UsageError
from agent.tail.text import read_text

_SECRETS = (secrets.TOKEN, secrets.ADMIN_TOKEN, secrets.READ_TOKEN, secrets.ENGINE_API_KEY)
_MAX_SIZE = 1024 * 1024
_SWEEPS = ("concurrency", "rate", "time_scale")


def load_config(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults of the command's options."""
    if path is None:
        return
    try:
        table = tomllib.loads(read_text(path, _MAX_SIZE))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    is_repeatable = {
        str(option.name): option.multiple
        for option in context.command.params
        if option.param_type_name == "option" and option.name != "config"
    }
    defaults = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in is_repeatable:
            raise UsageError(f"{path}: {_unknown(key, name, list(is_repeatable))}")
        if name in defaults:
            raise UsageError(f"{path}: '{key}' is given twice. Keep one spelling.")
        if isinstance(value, list) and name in _SWEEPS:
            value = ",".join(map(str, value))
        if isinstance(value, list | dict) and not is_repeatable[name]:
            raise UsageError(f"{path}: '{key}' takes one value, not a list or a table.")
        # As text, so that a value is checked just as a flag's would be.
        defaults[name] = _as_list(value) if is_repeatable[name] else _as_text(value)
    context.default_map = defaults


def _unknown(key: str, name: str, options: list[str]) -> str:
    if (variable := f"ENGINEWATCH_{name.upper()}") in _SECRETS:
        return f"'{key}' is a secret. Set {variable} or {variable}_FILE instead."
    if close := difflib.get_close_matches(name.lower(), options, n=1):
        return f"the key '{key}' is unknown. Did you mean '{close[0].replace('_', '-')}'?"
    return f"the key '{key}' is unknown. See --help for the options."


def _as_list(value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={_as_text(each)}" for key, each in value.items()]
    return [_as_text(each) for each in (value if isinstance(value, list) else [value])]


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
