"""What a long-running command claims before it starts: a port and a state folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from pathlib import Path

from agent.errors import CommandError, UsageError
from agent.net.addresses import address_of, parse_address

logger = logging.getLogger(__name__)

SIDECAR_ADDRESS = "127.0.0.1:9477"
SERVER_ADDRESS = "127.0.0.1:9470"


def listen(
    named: str | None, default: str, *, or_any_port: bool, option: str = "--listen"
) -> socket.socket:
    """Open a port. With `or_any_port`, a busy default gives way, but a named port never does."""
    address = parse_address(named or default, option)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise UsageError(f"Cannot listen on {address}: {reason}. Check {option}.") from error
        if named or not or_any_port:
            raise CommandError(f"{address} is in use. Choose another with {option}.") from error
    listener = socket.create_server((address.host, 0), family=family)
    logger.warning("%s is in use, so %s takes its place.", address, address_of(listener))
    return listener


def default_state_dir(name: str) -> Path:
    if by_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(by_systemd.split(":")[0])
    # Not Path.home(), which raises for a container's user that has none.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "enginewatch", name)


def claim_state_dir(folder: Path) -> int:
    """Returns the lock, which holds while any process has it open."""
    try:
        return _lock(folder / "lock")
    except BlockingIOError as error:
        raise CommandError(
            f"Another sidecar is already using {folder}. Stop it, or give this one its own "
            "--state-dir."
        ) from error
    except OSError as error:
        raise UsageError(
            f"Cannot keep state in {folder}: {error.strerror}. Choose another --state-dir."
        ) from error


def claim_database(file: Path, patience: float) -> None:
    """Locks a SQLite file until this process ends. Two servers would split its alerts."""
    real_file = file.resolve()
    deadline = time.monotonic() + patience
    while True:
        try:
            _lock(real_file.with_name(f"{real_file.name}.lock"))
            return
        except BlockingIOError as error:
            if time.monotonic() >= deadline:
                raise CommandError(
                    f"Another server is already using {file}. Stop it, or give this one its own "
                    "--db. Replicas need PostgreSQL."
                ) from error
        except OSError as error:
            raise UsageError(
                f"Cannot use {file} as the database: {error.strerror}. Check --db."
            ) from error
        time.sleep(0.1)


def _lock(path: Path) -> int:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock
