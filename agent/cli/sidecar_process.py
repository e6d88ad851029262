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
from agent.sidecar.settings import Secrets, Settings
from agent.sidecar.supervisor import LIFELINE

HANDOFF = "ENGINEWATCH_HANDOFF"
# Tells the engine's parent that the log was not read to its end.
_INTERRUPTED = 75


class Handoff(msgspec.Struct):
    settings: Settings
    listener: int


def _run() -> int:
    from agent.sidecar.loop import Sidecar

    handoff = msgspec.json.decode(os.environ.pop(HANDOFF), type=Handoff)
    settings, listener = handoff.settings, socket.socket(fileno=handoff.listener)
    known = Secrets(secrets.read_secret(secrets.TOKEN), secrets.read_secret(secrets.ENGINE_API_KEY))
    sidecar = Sidecar(settings, known, listener, say)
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
    log_ended = sidecar.run()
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
