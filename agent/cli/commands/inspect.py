"""`enginewatch inspect`"""

from pathlib import Path
from typing import Annotated

import typer

from agent.cli.options import common as options
from agent.errors import CommandError

MAX_CONTEXT = 200


def inspect(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="Logs of one engine, oldest first: files, globs, .gz, or - for standard input.",
        ),
    ],
    backend: options.Backend = "auto",
    rules: options.Rules = None,
    context: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=MAX_CONTEXT,
            help="Also print N raw log lines before and after each failure. They can hold "
            "prompts, so they go to the terminal only.",
        ),
    ] = 0,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="Write a one-file report to hand to others. It holds no raw log line.",
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Read an engine's saved logs and say what happened.

    Example: docker logs engine 2>&1 | enginewatch inspect -
    """
    from agent.cli.actions.inspection import inspect_logs
    from agent.cli.views import output

    inspection, excerpts = inspect_logs(
        files, options.named_backend(backend), rules or [], context, report=html
    )
    is_unknown = inspection.backend is None and inspection.phase == "unknown"
    if json:
        output.print_json(inspection)
        if not (excerpts or html or is_unknown):
            return
    from agent.cli.views import inspection as inspection_view  # it takes a while to import

    if not (json or is_unknown):
        inspection_view.print_inspection(inspection)
    inspection_view.print_excerpts(excerpts, stderr=json)
    if is_unknown:
        names = ", ".join("standard input" if name == "-" else name for name in files)
        raise CommandError(
            f"{names} is not from an engine that enginewatch recognises. If it is from one of "
            f"{', '.join(options.BACKEND_NAMES[:-1])}, name it with --backend."
        )
    if html:
        inspection_view.write_report(inspection, html)
