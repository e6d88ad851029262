"""`enginewatch inspect`"""

from typing import Annotated

import typer

from agent.cli import options
from agent.core.errors import CommandError, UsageError


def inspect(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="Logs of one engine, oldest first: files, globs, .gz, or - for standard input.",
        ),
    ],
    backend: options.Backend = "auto",
    json: options.Json = False,
) -> None:
    """Read finished logs and say what happened.

    Example: docker logs engine 2>&1 | enginewatch inspect -
    """
    from agent.cli import output
    from agent.cli.status_view import print_status
    from agent.core.reader import Reader
    from agent.tail.finished import STDIN, find_logs, read_log

    reader = Reader(options.named_backend(backend))
    paths = find_logs(files)
    size = sum(path.stat().st_size for path in paths if path != STDIN)
    blank = True
    with output.reading_progress(size) as advance:
        for path in paths:
            for batch in read_log(path, advance, output.say):
                blank = blank and not batch.oversized and not any(map(str.strip, batch.lines))
                reader.feed(batch)
    names = ", ".join("standard input" if name == "-" else name for name in files)
    if blank:
        raise UsageError(f"{names} is empty; engines also log to stderr, so capture it with 2>&1.")
    status = reader.fold.status()
    is_unknown = status.backend is None and status.phase == "unknown"
    if json:
        output.print_json(status)
    elif not is_unknown:
        print_status(status)
    if is_unknown:
        raise CommandError(
            f"{names} is not from an engine that enginewatch recognises; if it is from one of "
            f"{', '.join(options.BACKEND_NAMES)}, name it with --backend."
        )
