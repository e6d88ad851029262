"""The `enginewatch` program."""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from agent import __version__, logging_setup
from agent.cli.options.groups import with_log_level
from agent.cli.options.help import Command, Group, QuickCommand
from agent.errors import CommandError
from agent.supervisor import pid1

# Each is a function in the module of the same name in `agent.cli.commands`.
_COMMANDS = (
    *("run", "discover", "inspect", "status", "fleet", "calibrate", "bench", "plan", "compare"),
    *("gpu", "doctor", "server", "demo"),
)
_VARIABLE_PREFIXES = {"server": "ENGINEWATCH_SERVER", "demo": None}


def build_app(names: Sequence[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        callback=_options,
        help="Watch an inference engine: whether it is serving, why it is slow or failing, "
        "and how much load it can take.\n\n"
        "Example: enginewatch demo",
        # A pretty traceback would print local variables, which hold tokens and log text.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = getattr(importlib.import_module(f"agent.cli.commands.{name}"), name)
        app.command(
            cls=QuickCommand if name == "inspect" else Command,
            context_settings={"auto_envvar_prefix": _VARIABLE_PREFIXES.get(name, "ENGINEWATCH")},
        )(with_log_level(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"enginewatch {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    pid1.stop_on_sigterm()
    # The modules never become garbage, and a log's many short-lived objects have no cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    logging_setup.configure(blocking=True)
    arguments = sys.argv[1:] or ["--help"]
    app = build_app(arguments[:1] if arguments[0] in _COMMANDS else _COMMANDS)
    try:
        exit_status = app(arguments, prog_name="enginewatch", standalone_mode=False)
    except CommandError as error:
        print(f"enginewatch: {error}", file=sys.stderr)
        exit_status = error.exit_status
    except typer.TyperException as error:
        message = error.format_message()
        print(f"enginewatch: {message} See --help.", file=sys.stderr)
        exit_status = error.exit_code
    gc.freeze()  # which spares the interpreter a last collection
    sys.exit(exit_status)
