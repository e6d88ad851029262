"""Turns the options that a command declares into typer's parameters, and their values back."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer
from typer.core import TyperCommand

from agent.options import Argument, Group, Option

_REQUIRED = ...


class Declared(NamedTuple):
    """An option, with what its field or parameter says about it."""

    name: str
    kind: Any
    default: object
    option: Option
    heading: str | None

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED

    @property
    def flag(self) -> str:
        return f"--{self.word.replace('_', '-')}"

    @property
    def word(self) -> str:
        """The name, without the underscore that follows one of Python's keywords."""
        return self.name.removesuffix("_")

    @property
    def flags(self) -> str:
        """The flag, and its negation for a switch that is on by default."""
        return f"{self.flag}/--no-{self.flag[2:]}" if self.default is True else self.flag

    @property
    def help(self) -> str:
        is_list = any(get_origin(kind) is list for kind in (self.kind, *get_args(self.kind)))
        repeats = is_list and not isinstance(self.option, Argument)
        return f"{self.option.help} Repeatable." if repeats else self.option.help


def declared_by(source: Callable[..., object], heading: str | None = None) -> Iterator[Declared]:
    """Yield the options of a function or a struct, with those of its groups."""
    for name, kind, marker, default in _marked(source):
        if isinstance(marker, Group):
            yield from declared_by(marker.reader or kind, marker.heading or heading)
        elif marker.given_as:
            yield Declared(marker.name or name, marker.given_as, None, marker, heading)
        else:
            yield Declared(marker.name or name, kind, default, marker, heading)


def call(source: Callable[..., object], given: Mapping[str, Any]) -> object:
    """Call a function, or build a struct, with the checked values of its options."""
    values = {}
    for name, kind, marker, _ in _marked(source):
        if isinstance(marker, Group):
            values[name] = call(marker.reader or kind, given)
        elif given[marker.name or name] is not None:
            values[name] = _checked(marker.name or name, marker, given[marker.name or name])
    return source(**values)


def _marked(source: Callable[..., object]) -> Iterator[tuple[str, Any, Option | Group, object]]:
    """Yield the name, type, marker and default of each parameter that has a marker."""
    for name, parameter in inspect.signature(source).parameters.items():
        if get_origin(parameter.annotation) is Annotated:
            kind, marker = get_args(parameter.annotation)
            has_default = parameter.default is not parameter.empty
            yield name, kind, marker, parameter.default if has_default else _REQUIRED


def _checked(name: str, option: Option, value: object) -> object:
    try:
        return option.check(value) if option.check else value
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"'--{name.replace('_', '-')}'") from error


def as_parameter(declared: Declared, **more: Any) -> inspect.Parameter:
    """Return the parameter from which typer reads this option."""
    option = declared.option
    more |= {"metavar": option.metavar, "help": declared.help, "readable": option.readable}
    if isinstance(option, Argument):
        info = typer.Argument(declared.default, **more)
    else:
        info = typer.Option(
            declared.default,
            declared.flags,
            show_default=option.default or True,
            min=option.min,
            max=option.max,
            case_sensitive=not option.any_case,
            rich_help_panel=declared.heading,
            **more,
        )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(declared.name, keyword, default=info, annotation=declared.kind)


def adjusted(parameters: list[Any], options: Mapping[str, Declared]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # typer would show <bool>, as if it took a value
        declared = options.get(parameter.name)
        parameter.process_value = functools.partial(_process_value, parameter, declared)
    return parameters


def _process_value(parameter: Any, declared: Declared | None, ctx: Any, value: Any) -> Any:
    """Convert a value as typer does, but without typer where there is nothing to check.

    For its first conversion typer imports pydantic, which takes as long as 100,000 log lines.
    """
    if value is parameter.default and not parameter.required:
        return value
    # A TOML file can hold a null character, which typer refuses in a path.
    texts = value if isinstance(value, list | tuple) else [value]
    if declared and value and all(isinstance(text, str) and "\0" not in text for text in texts):
        is_optional = get_origin(declared.kind) in (Union, UnionType)
        kind = get_args(declared.kind)[0] if is_optional else declared.kind
        if kind is str or (get_origin(kind) is Literal and value in get_args(kind)):
            return value
        if kind is Path and not declared.option.readable:
            return Path(value)
        if kind in (list[str], list[Path]) and not declared.option.readable:
            return [get_args(kind)[0](text) for text in texts]
    return type(parameter).process_value(parameter, ctx, value)


class Command(TyperCommand):
    options: Mapping[str, Declared] = {}

    def get_params(self, ctx: Any) -> list[Any]:
        return adjusted(super().get_params(ctx), self.options)
