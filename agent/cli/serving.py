"""Runs the control server, and tells its owner how to sign in and how to join a box."""

import socket
from pathlib import Path

from agent.cli import secrets
from agent.cli.output import say
from agent.cli.resources import address_of
from agent.control.app import run_server
from agent.control.auth import Tokens
from agent.control.store import Store
from agent.core.errors import UsageError
from agent.core.network import Address


def serve(listener: socket.socket, database: Path, *, show_join_line: bool) -> None:
    report, admin = secrets.read_secret(secrets.TOKEN), secrets.read_secret(secrets.ADMIN_TOKEN)
    if report and report == admin:
        raise UsageError(
            f"{secrets.TOKEN} and {secrets.ADMIN_TOKEN} are the same, so any box could read the "
            "fleet; give them different values."
        )
    store = Store(database)
    tokens = Tokens(report or store.own_token("report"), admin or store.own_token("admin"))
    address = address_of(listener)
    # A token that the user set is the user's secret, and is never printed.
    if admin:
        say(f"dashboard at {address.url}/ (sign in with {secrets.ADMIN_TOKEN})")
    else:
        say(f"dashboard at {address.url}/?token={tokens.admin}")
    if show_join_line:
        is_everywhere = address.host in ("0.0.0.0", "::")
        reachable = Address(socket.getfqdn(), address.port) if is_everywhere else address
        say(
            f"join a box with: {secrets.TOKEN}={'...' if report else tokens.report} "
            f"enginewatch run --log ENGINE.log --control-url {reachable.url}"
        )
    run_server(listener, store, tokens)
