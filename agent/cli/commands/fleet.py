"""The `fleet` command."""

from agent.cli.control_client import ControlUrl, fetch
from agent.cli.resources import SERVER_ADDRESS
from agent.cli.views import output
from agent.cli.views.fleet import render_fleet, render_outage
from agent.cli.views.terminal import console
from agent.cli.views.watching import Watch, keep_showing
from agent.control.fleet.verdicts import Verdicts
from agent.options import CaFile, Json


def fleet(
    control_url: ControlUrl = f"http://{SERVER_ADDRESS}",
    watch: Watch = False,
    json: Json = False,
    ca_file: CaFile = None,
) -> None:
    """The token comes from ENGINEWATCH_READ_TOKEN or ENGINEWATCH_ADMIN_TOKEN.

    Example: enginewatch fleet --control-url https://control.example:9470 --watch
    """
    if watch:
        keep_showing(
            lambda: _fetch(control_url, ca_file),
            render_fleet,
            lambda problem, last: render_outage(problem, last.time),
            as_json=json,
            full_screen=True,
        )
    elif json:
        output.print_json(_fetch(control_url, ca_file))
    else:
        console().print(render_fleet(_fetch(control_url, ca_file)))


def _fetch(url: str, ca_file: str | None) -> Verdicts:
    return fetch(url, "/fleet", Verdicts, ca_file)
