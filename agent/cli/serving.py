"""Runs the control server."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from pathlib import Path

import uvloop
from aiohttp import web

from agent import logging_setup, secrets
from agent.cli import banner
from agent.cli.resources import claim_database
from agent.control.api.shortcut import with_shortcut
from agent.control.app import make_app
from agent.control.context import ServerSettings, Tokens
from agent.control.storage import tokens as stored
from agent.control.storage.database import open_database, sqlite_file
from agent.errors import UsageError
from agent.net.addresses import Address, address_of, is_loopback
from agent.net.files import allow_most_open_files
from agent.sidecar.systemd import ServiceManager

logger = logging.getLogger(__name__)
# A whole fleet connects at once after a restart.
_BACKLOG = 4096
# A child outlives its sidecar by a moment, so that of the last run may still be stopping.
_PREDECESSOR_WAIT = 10.0


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        reason = "not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else None
        raise UsageError(
            f"Cannot use --tls-cert {certificate} and --tls-key: {reason or error.strerror}."
        ) from error
    return context


def serve(
    listener: socket.socket,
    database_name: str,
    settings: ServerSettings,
    tls: ssl.SSLContext | None = None,
    *,
    shares_token: bool = True,
    is_a_child: bool = False,
) -> None:
    """Serve until a signal. `is_a_child` is for `run --dashboard`, which no other worker joins."""
    names = (secrets.TOKEN, secrets.ADMIN_TOKEN, secrets.READ_TOKEN)
    report, admin, read = given = [secrets.read_secret(name) for name in names]
    if same := [
        name for name, each in zip(names, given, strict=True) if each and given.count(each) > 1
    ]:
        raise UsageError(f"{' and '.join(same)} are the same. Give each token a different value.")
    if file := sqlite_file(database_name):
        claim_database(file, _PREDECESSOR_WAIT if is_a_child else 0)
    database = open_database(database_name)
    with database.begin() as connection:
        tokens = Tokens(
            report=(report or stored.own(connection, "report")) if shares_token else None,
            admin=admin or stored.own(connection, "admin"),
            read=read,
            made_report=not report,
        )
    address, scheme = address_of(listener), "https" if tls else "http"
    is_everywhere = address.host in ("0.0.0.0", "::")
    reachable = Address(socket.getfqdn(), address.port) if is_everywhere else address
    settings = settings._replace(tokens=tokens, own_url=f"{scheme}://{reachable}")
    local = address.url.replace("http", scheme, 1)
    logging_setup.configure(blocking=False)
    banner.show_sign_in(local, None if admin else tokens.admin, file)
    if tokens.report and not is_a_child:
        banner.show_join_line(settings.base_url, None if report else tokens.report, file)
    if not (tls or is_loopback(address.host)):
        logger.warning("Tokens are sent unencrypted. Use --tls-cert or a TLS proxy.")
    allow_most_open_files()  # each sidecar keeps a connection
    # Reports and views make many small objects and few cycles, so collecting often is wasted.
    # With thousands of connections, each collection also holds up every request for some time.
    gc.freeze()
    gc.set_threshold(400_000, 10, 10)
    _take_turns()
    uvloop.run(_run(make_app(database, settings), listener, tls))


def _take_turns() -> None:
    """Keep a thread that wakes from taking the core at once.

    The event loop lets go of Python's global lock at each read from a socket. A thread that
    surveys the fleet would take it each time, and delay every request by 5 ms.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


async def _run(app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    stop, manager = asyncio.Event(), ServiceManager()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # No access log: the sign-in link has the token in it.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    if server := runner.server:
        server.request_handler = with_shortcut(app, server.request_handler)
    await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
    manager.ready()
    stopped = asyncio.ensure_future(stop.wait())
    while not stopped.done():
        manager.alive()
        await asyncio.wait([stopped], timeout=manager.interval)
    manager.stopping()
    await runner.cleanup()
