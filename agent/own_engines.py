"""`--engine-spec`: the user's own engine files, which have the format of ours."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from agent.engines.catalog import ENGINES, GENERIC, OPENAI
from agent.engines.spec import EngineSpec, parse_spec
from agent.errors import UsageError
from agent.options import Option
from agent.tail.text import read_text

# The sidecar gets its settings in one environment variable, which Linux limits to 128 KiB.
_MAX_SIZE = 16 * 1024
_RESERVED = ("auto", OPENAI, GENERIC)


def add_own_engines(paths: Sequence[Path]) -> list[EngineSpec]:
    """Read the files, and add their engines to the catalog."""
    specs: dict[str, EngineSpec] = {}
    for path in dict.fromkeys(paths):
        spec = read_spec(path)
        if specs.setdefault(spec.name, spec) is not spec:
            raise _unusable(path, f"another file has the `name` {spec.name} too")
    ENGINES.add_own(specs.values())
    return list(specs.values())


def read_spec(path: Path) -> EngineSpec:
    """Return the spec in a file, or raise UsageError with the key that is wrong."""
    text = read_text(path, _MAX_SIZE)
    try:
        spec = parse_spec(text, _name_of(path))
    except (ValueError, RecursionError) as error:
        raise _unusable(path, str(error)) from error
    if spec.name in _RESERVED:
        raise _unusable(path, f"{spec.name} cannot be its name. Set `name` to another")
    if unknown := set(spec.embeds) - ENGINES.keys():
        raise _unusable(path, f"`embeds` names {min(unknown)}, which is no known engine")
    for key in ("parser", "api"):
        if getattr(spec, key) not in _shipped_code(key):
            raise _unusable(path, f"`{key}` must be left out, or be that of one of our engines")
    return spec


def _name_of(path: Path) -> str:
    name = path.absolute().parent.name if path.stem == "engine" else path.stem
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip(".-")[:40] or "engine"


def _shipped_code(key: str) -> set[str]:
    default = EngineSpec(name="default", title="Default", owners=("default",))
    return {getattr(spec, key) for spec in (default, *ENGINES.values())}


def _unusable(path: Path, why: str) -> UsageError:
    return UsageError(f"The engine file {path} cannot be used: {why}.")


OwnEngines = Annotated[
    Sequence[EngineSpec],
    Option(
        "A TOML file that describes an engine of your own.",
        "FILE",
        add_own_engines,
        name="engine_spec",
        given_as=list[Path],
    ),
]
