"""`enginewatch doctor`"""

from agent.cli.options import common as options
from agent.cli.options.groups import with_options
from agent.cli.options.run import Setup, read_setup
from agent.errors import CommandError, UsageError


@with_options(read_setup)
def doctor(setup: Setup, json: options.Json = False) -> None:
    """Check a set-up, and print what the sidecar would send. It takes the options of run.

    It starts no engine, sends no load or report, and does not touch the state folder.

    Example: enginewatch doctor --log engine.log --control-url http://127.0.0.1:9470

    Example: enginewatch doctor --config /etc/enginewatch/chat.toml
    """
    from rich.text import Text

    from agent.cli.actions.attach import attach
    from agent.cli.actions.checkup import examine
    from agent.cli.views import output
    from agent.cli.views.terminal import console

    if setup.settings.watches_all:
        raise UsageError(
            "doctor checks one engine. Choose it with --pid, from 'enginewatch discover'."
        )
    checkup = examine(attach(setup.settings, setup.command, setup.pid), setup.command)
    if json:
        output.print_json(checkup)
    else:
        colours = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}
        for check in checkup.checks:
            verdict = (f"{check.result:8}", colours[check.result])
            console().print(Text.assemble(verdict, f"{check.name:8}", check.detail), soft_wrap=True)
        if checkup.would_send:
            console().print("\nThis would be sent. It does not include a calibration result.")
            output.print_json(checkup.would_send)
    if failed := [check.name for check in checkup.checks if check.result == "failed"]:
        raise CommandError(f"{len(failed)} of the checks failed: {', '.join(failed)}.")
