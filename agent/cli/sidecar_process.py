"""The process that `run` becomes, or that the engine's parent keeps running."""

import os
import signal
import socket
import sys
import threading
from typing import NoReturn

import msgspec

from agent.cli import secrets
from agent.cli.output import say
from agent.cli.resources import address_of
from agent.core.errors import CommandError
from agent.sidecar import first_process
from agent.sidecar.settings import Secrets, Settings
from agent.sidecar.supervisor import LIFELINE
from agent.sidecar.systemd import ServiceManager

HANDOFF = "ENGINEWATCH_HANDOFF"
# Tells the engine's parent that the log was not read to its end.
_INTERRUPTED = 75


class Handoff(msgspec.Struct):
    settings: Settings
    listener: int


def read_secrets(settings: Settings) -> Secrets:
    return Secrets(
        secrets.read_secret(secrets.TOKEN),
        secrets.read_secret(secrets.ENGINE_API_KEY),
        secrets.read_secret(secrets.MASTER_TOKEN) if settings.vast else None,
    )


def _run() -> int:
    first_process.stop_on_sigterm()
    first_process.release_sigterm()
    from agent.sidecar.loop import Sidecar

    manager = ServiceManager()
    handoff = msgspec.json.decode(os.environ.pop(HANDOFF), type=Handoff)
    settings, listener = handoff.settings, socket.socket(fileno=handoff.listener)
    sidecar = Sidecar(settings, read_secrets(settings), listener, say)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sidecar.stop())

    def stop_with_parent() -> None:
        os.read(int(os.environ[LIFELINE]), 1)
        sidecar.stop(log_is_complete=True)

    if settings.supervised:
        threading.Thread(target=stop_with_parent, daemon=True).start()
    say(
        f"{sidecar.worker} serves {address_of(listener).url}/status "
        f"and keeps its state in {settings.state_dir}"
    )
    manager.ready()
    log_ended = sidecar.run(manager)
    return _INTERRUPTED if settings.supervised and not log_ended else 0


def main() -> NoReturn:
    try:
        status = _run()
    except CommandError as error:
        say(str(error))
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


if __name__ == "__main__":
    main()
