"""The reference page of the engines."""

from collections.abc import Iterable, Sequence

from agent.engines.catalog import ENGINES
from agent.engines.spec import EngineSpec, Server

PAGE = """\
# Engines

<!-- Generated from the engine.toml files by `make docs`. Edit those, not this page. -->

## What is read

| `--backend` | Engine | From the log | From metrics | Health route |
|---|---|---|---|---|
{read}
## What is discovered

The port is that of the engine's API.

| Backend | Command | Port option | Port, if the command sets none |
|---|---|---|---|
{discovered}
## Flags that are reported

These flags and environment variables change an engine's speed, so they are read from its process.

| Backend | Flags and variables |
|---|---|
{flags}"""


def render() -> str:
    """Return the page."""
    specs = ENGINES.values()
    return PAGE.format(
        read="".join(map(_read_row, specs)),
        discovered="".join(_discovered_row(spec, spec.server) for spec in specs if spec.server),
        flags="".join(_flags_row(spec) for spec in specs if spec.flags.values),
    )


def _read_row(spec: EngineSpec) -> str:
    title = ", ".join(filter(None, (spec.title, spec.docs.note)))
    return _row(spec, title, spec.docs.log, spec.docs.metrics, f"`{spec.health.path}`")


def _discovered_row(spec: EngineSpec, server: Server) -> str:
    commands = _as_code(map(_as_typed, server.commands))
    if server.landmark:
        commands += f" in {spec.title}'s folder"
    variable = server.address_variable or server.port_variable
    ports = [f"`{variable}`"] if variable else []
    ports.append(str(server.port))
    if server.older_port:
        ports.append(f"{server.older_port} in earlier versions")
    if server.picks_a_port:
        ports.append("the next free one")
    options = "" if server.address_variable else _as_code(server.port_flags)
    return _row(spec, commands, options, ", or ".join(ports))


def _flags_row(spec: EngineSpec) -> str:
    flags: Sequence[str | Sequence[str]] = (*spec.flags.values, *spec.flags.switches)
    return _row(spec, _as_code(flag if isinstance(flag, str) else flag[0] for flag in flags))


def _as_typed(command: str) -> str:
    if command.endswith(".py"):
        return f"python {command}"
    return f"python -m {command}" if "." in command else command


def _as_code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _row(spec: EngineSpec, *cells: str) -> str:
    return f"| `{spec.name}` | {' | '.join(cells)} |\n"
