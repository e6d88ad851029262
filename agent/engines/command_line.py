"""Reads flags from an engine's command line. It can hold keys, so only known ones are taken."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from agent.engines.catalog import ENGINES
from parsers.events import Setting

# No such value can hold a key, a path or a prompt template.
_VALUE = re.compile(r"-?[\w.,:+]{1,24}")
_OFF = ("false", "0", "off")


def performance_flags(
    backend: str, command: Sequence[str], environment: Mapping[str, str]
) -> dict[str, Setting]:
    """By each flag's long name. As in the engines, a flag wins over a variable, and a later one."""
    flags = ENGINES[backend].flags
    switches = _by_spelling(flags.switches)
    names = _by_spelling(flags.values) | switches
    found: dict[str, Setting] = {}
    for variable, name in names.items():
        if variable[0] != "-" and _VALUE.fullmatch(value := environment.get(variable, "")):
            found[name] = value
    for word, following in pairwise([*command, ""]):
        flag, has_value, value = word.partition("=")
        if word[:1] == "-" and (name := names.get(flag.replace("_", "-"), "")):
            found[name] = name in switches or _setting(value if has_value else following)
    return found


def flag_value(arguments: Sequence[str], flags: Sequence[str]) -> str | None:
    """Return the value of the last of these flags, as the engines do."""
    found = None
    for word, following in pairwise([*arguments, ""]):
        flag, equals, value = word.partition("=")
        if flag in flags:
            found = value if equals else following
    return found


def metrics_port(backend: str, command: Sequence[str]) -> int | None:
    """Return the port that a command gives to its metrics, if they have one of their own."""
    metrics = ENGINES[backend].metrics
    if metrics is None or (flag_value(command, metrics.enabling_flags) or "").lower() in _OFF:
        return None
    given = flag_value(command, metrics.port_flags) or ""
    return int(given) if re.fullmatch(r"[0-9]{1,5}", given) else metrics.port


def _setting(value: str) -> Setting:
    # Some flags took no value in earlier versions, and the next flag follows at once.
    if not value or re.match(r"-\D", value):
        return True
    return value if _VALUE.fullmatch(value) else "set"


def _by_spelling(flags: Sequence[str | Sequence[str]]) -> dict[str, str]:
    rows = [[flag] if isinstance(flag, str) else flag for flag in flags]
    return {spelling: row[0] for row in rows for spelling in row}
