"""The `fleet` command."""

from contextlib import closing
from typing import Annotated

import msgspec

from agent import secrets
from agent.cli.resources import SERVER_ADDRESS
from agent.cli.views import output
from agent.cli.views.fleet import render_fleet, render_outage
from agent.cli.views.terminal import console
from agent.cli.views.watching import Watch, keep_showing
from agent.control.fleet.verdicts import Verdicts
from agent.errors import CommandError, UsageError
from agent.net.addresses import explain
from agent.net.http import HttpClient
from agent.options import CaFile, Json, Option, http_url

_TIMEOUT = 10.0
_TOKENS = f"{secrets.READ_TOKEN} or {secrets.ADMIN_TOKEN}"


def fleet(
    control_url: Annotated[
        str, Option("The control server's address.", "URL", http_url)
    ] = f"http://{SERVER_ADDRESS}",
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
    token = secrets.read_secret(secrets.READ_TOKEN) or secrets.read_secret(secrets.ADMIN_TOKEN)
    if token is None:
        raise UsageError(f"Set {_TOKENS} to the control server's token.")
    try:
        with closing(HttpClient(url, timeout=_TIMEOUT, token=token, ca_file=ca_file)) as client:
            reply = client.get("/api/v1/fleet")
    except OSError as error:
        raise CommandError(
            f"Cannot reach the control server at {url}: {explain(error)}."
        ) from error
    status = reply.status
    if status in (401, 403):
        raise CommandError(
            f"The control server rejected the token (HTTP {status}). Check {_TOKENS}."
        )
    if status == 429 or status >= 500:
        raise CommandError(f"The control server at {url} returned HTTP {status}.")
    try:
        return msgspec.json.decode(reply.body, type=Verdicts)
    except msgspec.DecodeError as error:
        raise CommandError(
            f"{url} is not a control server (HTTP {status}). Check --control-url."
        ) from error
