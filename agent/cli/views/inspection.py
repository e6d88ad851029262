"""The result of `inspect`, in the terminal and as a one-file report."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import asdict
from rich.text import Text

from agent import __version__
from agent.cli.views.status import print_status
from agent.cli.views.terminal import console
from agent.engines.catalog import ENGINES
from agent.errors import CommandError
from agent.reading.incidents import Excerpt, Inspection
from agent.schema.problems import Incident
from parsers.redact import printable


def print_inspection(inspection: Inspection) -> None:
    incidents, failure = inspection.incidents, inspection.failure
    is_only_the_failure = failure is not None and [each.count for each in incidents] == [1]
    listed = []
    for each in () if is_only_the_failure else incidents:
        outcome = "fatal" if each.fatal else "survived"
        notes = ", ".join(filter(None, (outcome, _times(each), _place(each))))
        listed.append(
            Text.assemble((each.kind, "bold"), f": {each.message} ", (f"({notes})", "dim"))
        )
        if each.fatal and not (failure and failure.hint == each.hint):
            listed.append(Text(f"  {each.hint}", "dim"))
    if inspection.incidents_omitted:
        listed.append(Text(f"{inspection.incidents_omitted:,} earlier faults are not listed."))
    print_status(inspection, Text("\n").join(listed))


def print_excerpts(excerpts: Iterable[Excerpt], *, stderr: bool) -> None:
    terminal = console(stderr=stderr)
    for incident, lines in excerpts:
        terminal.print(Text(f"\n{incident.kind} at {_place(incident)}:", "bold"))
        for number, line in lines.items():
            is_cause = number == incident.line
            margin = (f"{'>' if is_cause else ' '} {number:6}  ", "bold red" if is_cause else "dim")
            terminal.print(Text.assemble(margin, printable(line)), soft_wrap=True)


def write_report(inspection: Inspection, path: Path) -> None:
    from agent.render.pages import render  # Jinja is slow to import

    page = render(
        "inspection.html",
        status=inspection,
        engine=ENGINES[inspection.backend].title if inspection.backend else "Unknown program",
        requests=asdict(inspection.requests),
        place=_place,
        version=__version__,
    )
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from error


def _times(incident: Incident) -> str:
    return f"{incident.count:,} times" if incident.count > 1 else ""


def _place(incident: Incident) -> str:
    line = f"line {incident.line}" if incident.line else ""
    return f"{line} of {printable(incident.file)}" if incident.file else line
