"""A control server as a child of `run --dashboard` or `demo`. It ends when its parent does."""

import logging
import os
import secrets as random_secrets
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from agent import logging_setup, secrets
from agent.cli import resources
from agent.errors import CommandError
from agent.net.addresses import address_of
from agent.supervisor.parent import NOTIFY_VARIABLES


class OwnServer(NamedTuple):
    url: str
    token: str
    process: subprocess.Popen[bytes]
    # The server runs while any process holds this open.
    lifeline: int


def start(database: Path, listen: str | None) -> OwnServer:
    secrets.read_secret(secrets.ADMIN_TOKEN)
    token = secrets.read_secret(secrets.TOKEN) or random_secrets.token_urlsafe(24)
    # It must not speak to systemd for the sidecar.
    inherited = {name: value for name, value in os.environ.items() if name not in NOTIFY_VARIABLES}
    watched, lifeline = os.pipe()
    with resources.listen(listen, resources.SERVER_ADDRESS, or_any_port=True) as listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(database)],
            stdin=watched,
            env={**inherited, secrets.TOKEN: token},
            pass_fds=[listener.fileno()],
            start_new_session=True,  # it must outlive a Ctrl-C to take the last report
        )
        os.close(watched)
        return OwnServer(address_of(listener).url, token, process, lifeline)


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from agent.cli.serving import serve
    from agent.control.context import ServerSettings

    logging_setup.configure(blocking=True)
    try:
        listener = socket.socket(fileno=int(sys.argv[1]))
        serve(listener, sys.argv[2], ServerSettings(), is_a_child=True)
    except CommandError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(error.exit_status)
