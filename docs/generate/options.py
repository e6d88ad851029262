"""The reference page of the commands and their options."""

import re
from collections.abc import Iterator

from agent.cli.main import COMMANDS, options_of, variable_prefix
from agent.cli.options.parsing import Declared
from agent.options import Argument

INTRODUCTION = """\
# Options

<!-- Generated from the options' declarations by `make docs`. Edit those, not this page. -->

This page lists each command's options, as `enginewatch COMMAND --help` does. In the file that
`--config` names, an option's key is its flag without the leading dashes.
[Configuration](configuration.md) says which source takes precedence, and has
[more about some options](configuration.md#more-about-some-options).
"""
HEADER = """\
| Option | Default | Variable | Meaning |
|---|---|---|---|"""
# Flags, variables and routes, which are set as code.
NAME = re.compile(r"--[a-z][a-z0-9-]*|[A-Z]+_[A-Z_=]+|(?<= )/[a-z]+")


def render() -> str:
    return "\n".join([INTRODUCTION, *(line for name in COMMANDS for line in _section(name))])


def _section(name: str) -> Iterator[str]:
    yield f"## `{name}`\n\n{COMMANDS[name]}\n"
    options = options_of(name)
    if name == "doctor":
        yield "It takes the options of [`run`](#run), except `--all`, and also these.\n"
        options = [option for option in options if option not in options_of("run")]
    yield HEADER
    for option in options:
        variable = _variable(option, variable_prefix(name))
        yield f"| {_usage(option)} | {_default(option)} | {variable} | {_marked_up(option.help)} |"
    yield ""


def _usage(declared: Declared) -> str:
    option = declared.option
    if isinstance(option, Argument):
        return f"`{option.metavar}`"
    if declared.kind is bool:
        return ", ".join(f"`{flag}`" for flag in declared.flags.split("/"))
    return f"`{declared.flag} {option.metavar}`"


def _default(declared: Declared) -> str:
    if declared.option.default:
        return _marked_up(declared.option.default)
    match declared.default:
        case _ if declared.is_required:
            return "required"
        case None:
            return "none"
        case bool(is_on):
            return "on" if is_on else "off"
        case float(number):
            return f"{number:g}"
        case value:
            return str(value)


def _variable(declared: Declared, prefix: str | None) -> str:
    if prefix is None or isinstance(declared.option, Argument):
        return ""
    return f"`{prefix}_{declared.word.upper()}`"


def _marked_up(text: str) -> str:
    return NAME.sub(r"`\g<0>`", text)
