"""The loop behind `--watch`."""

import contextlib
import time
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from rich.console import RenderableType
from rich.live import Live

from agent.cli.views.terminal import console
from agent.errors import CommandError
from agent.options import Option

_Document = TypeVar("_Document")
_INTERVAL = 2

Watch = Annotated[
    bool, Option(f"Update every {_INTERVAL} s until Ctrl-C. With --json, print a line each time.")
]


def keep_showing(
    fetch: Callable[[], _Document],
    render: Callable[[_Document], RenderableType],
    render_outage: Callable[[str, _Document], RenderableType],
    *,
    as_json: bool,
    full_screen: bool = False,
) -> None:
    """Redraw a terminal until Ctrl-C. Any other output gets one answer after another.

    A first fetch that fails is an error. A later failure replaces the last answer, which could
    otherwise be taken for a current one.
    """
    document, problem = fetch(), None
    terminal = console()
    redraws = terminal.is_terminal and not as_json
    live = Live(console=terminal, screen=full_screen, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live if redraws else contextlib.nullcontext():
        while True:
            view = render_outage(problem, document) if problem else render(document)
            if as_json:
                line = msgspec.json.encode({"error": problem} if problem else document)
                print(line.decode(), flush=True)
            elif redraws:
                live.update(view, refresh=True)
            else:
                terminal.print(view, "")
            time.sleep(_INTERVAL)
            try:
                document, problem = fetch(), None
            except CommandError as error:
                problem = str(error)
