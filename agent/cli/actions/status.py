"""Asks a running sidecar for its status."""

import contextlib
import time
from collections.abc import Sequence

import msgspec
import requests
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from agent import secrets
from agent.cli.actions.resources import SIDECAR_ADDRESS
from agent.cli.views.status import render_workers
from agent.cli.views.terminal import console
from agent.errors import CommandError
from agent.host.discovery.sidecars import sidecar_urls
from agent.net.addresses import explain, parse_address
from agent.schema.status import LiveStatus

_WATCH_INTERVAL = 2.0


def local_urls() -> list[str]:
    """This user's sidecars. If there is none, a service's may have the default port."""
    default = parse_address(SIDECAR_ADDRESS).url
    return sorted(sidecar_urls(), key=lambda url: url != default) or [default]


def fetch_all(urls: Sequence[str]) -> tuple[list[LiveStatus], object]:
    """Several sidecars give one document in the form that `run --all` has."""
    if len(urls) == 1:
        return fetch_status(urls[0])
    statuses = [status for url in urls for status in fetch_status(url)[0]]
    return statuses, {"workers": statuses}


def fetch_status(agent_url: str) -> tuple[list[LiveStatus], object]:
    """The status of each of a sidecar's workers, and the document that --json prints."""
    session = requests.Session()
    session.trust_env = False
    token = secrets.read_secret(secrets.TOKEN)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        reply = session.get(
            f"{agent_url}/status", headers=headers, timeout=5, allow_redirects=False
        )
    except requests.RequestException as error:
        raise CommandError(
            f"No sidecar answers at {agent_url}: {explain(error)}. Start one with "
            "'enginewatch run', or set --agent-url."
        ) from error
    if reply.status_code == 401:
        raise CommandError(f"{agent_url} needs a token. Set {secrets.TOKEN} to the sidecar's.")
    try:
        document = msgspec.json.decode(reply.content, type=dict[str, object])
        statuses = msgspec.convert(document.get("workers", [document]), list[LiveStatus])
    except msgspec.DecodeError:
        statuses = [LiveStatus()]
    if any(status.id is None for status in statuses):
        raise CommandError(f"{agent_url} is not a sidecar. Check --agent-url.")
    return statuses, {"workers": statuses} if "workers" in document else statuses[0]


def watch_status(urls: Sequence[str], *, as_json: bool) -> None:
    """Redraws a terminal. Anything else gets one status after another, with --json one a line."""
    fetch_all(urls)  # a mistake ends the command, and a later outage does not
    terminal = console()
    redraws = terminal.is_terminal and not as_json
    live = Live(console=terminal, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live if redraws else contextlib.nullcontext():
        while True:
            screen: RenderableType
            try:
                statuses, document = fetch_all(urls)
                screen = render_workers(statuses)
            except CommandError as error:  # the old status is not left standing as if it were true
                screen, document = Text(str(error), "bold red"), {"error": str(error)}
            screen = Group(Text(f"At {time.strftime('%H:%M:%S')}", "dim"), screen)
            if as_json:
                print(msgspec.json.encode(document).decode(), flush=True)
            elif redraws:
                live.update(screen, refresh=True)
            else:
                terminal.print(screen)
            time.sleep(_WATCH_INTERVAL)
