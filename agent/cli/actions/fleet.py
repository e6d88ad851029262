"""Asks the control server for the fleet's verdicts, once or repeatedly."""

import contextlib
import time
from urllib.parse import urlsplit

import msgspec
import requests
from rich.live import Live

from agent import secrets
from agent.cli.views import output
from agent.cli.views.fleet import render_fleet, render_outage
from agent.cli.views.terminal import console
from agent.control.fleet.verdicts import Verdicts
from agent.errors import CommandError, UsageError
from agent.net.addresses import explain, is_loopback

_PAUSE, _TIMEOUT = 2.0, 10.0
_TOKENS = f"{secrets.READ_TOKEN} or {secrets.ADMIN_TOKEN}"


def show_fleet(url: str, ca_file: str | None, *, json: bool) -> None:
    verdicts = _fetch(url, ca_file)
    if json:
        output.print_json(verdicts)
    else:
        console().print(render_fleet(verdicts))


def watch_fleet(url: str, ca_file: str | None, *, json: bool) -> None:
    """A first request that fails is an error. A later one is shown, and tried again."""
    verdicts = _fetch(url, ca_file)
    terminal, problem = console(), None
    is_live = terminal.is_terminal and not json
    screen = Live(console=terminal, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), screen if is_live else contextlib.nullcontext():
        while True:
            view = render_outage(problem, verdicts.time) if problem else render_fleet(verdicts)
            if json:
                document = {"error": problem} if problem else verdicts
                print(msgspec.json.encode(document).decode(), flush=True)
            elif is_live:
                screen.update(view, refresh=True)
            else:
                terminal.print(view, "")
            time.sleep(_PAUSE)
            try:
                verdicts = _fetch(url, ca_file)
                problem = None
            except CommandError as error:
                problem = str(error)


def _fetch(url: str, ca_file: str | None) -> Verdicts:
    token = secrets.read_secret(secrets.READ_TOKEN) or secrets.read_secret(secrets.ADMIN_TOKEN)
    if token is None:
        raise UsageError(f"Set {_TOKENS} to the control server's token.")

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        # As `auth`, so that an entry in ~/.netrc does not replace it.
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    try:
        with requests.Session() as session:
            session.trust_env = not is_loopback(urlsplit(url).hostname or "")
            reply = session.get(
                f"{url}/api/v1/fleet",
                auth=authorize,
                verify=ca_file or True,
                timeout=_TIMEOUT,
                allow_redirects=False,
            )
    except requests.RequestException as error:
        raise CommandError(
            f"Cannot reach the control server at {url}: {explain(error)}."
        ) from error
    status = reply.status_code
    if status in (401, 403):
        raise CommandError(
            f"The control server rejected the token (HTTP {status}). Check {_TOKENS}."
        )
    if status == 429 or status >= 500:
        raise CommandError(f"The control server at {url} returned HTTP {status}.")
    try:
        return msgspec.json.decode(reply.content, type=Verdicts)
    except msgspec.DecodeError as error:
        raise CommandError(
            f"{url} is not a control server (HTTP {status}). Check --control-url."
        ) from error
