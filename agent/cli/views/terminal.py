"""What the commands' tables and consoles have in common."""

from rich.console import Console
from rich.table import Table

from agent.schema.health import traits_of

_COLOURS = {"good": "green", "busy": "blue", "idle": "default", "warn": "yellow", "bad": "red"}


def console(*, stderr: bool = False) -> Console:
    # Log text is never markup.
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def table(*headers: str, names_first: bool = False) -> Table:
    """Of figures, so aligned to the right."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        made.add_column(header, justify="right", no_wrap=bool(header))
    if names_first:
        made.columns[0].justify = "left"
    return made


def colour_of(state: str) -> str:
    return _COLOURS[traits_of(state).tone]
