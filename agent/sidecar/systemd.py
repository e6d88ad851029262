"""systemd's notify protocol. Without NOTIFY_SOCKET it does nothing."""

import contextlib
import os
import socket
import time

from agent.supervisor.parent import NOTIFY_VARIABLES

_FEEDS_PER_TIMEOUT = 4


class ServiceManager:
    def __init__(self) -> None:
        # Taken out, so that no child speaks for us.
        address, timeout, _ = (os.environ.pop(name, "") for name in NOTIFY_VARIABLES)
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        seconds = int(timeout) / 1e6 if timeout.isdecimal() else 0
        # How often to call `alive`. None without a watchdog.
        self.interval = seconds / _FEEDS_PER_TIMEOUT or None
        self._fed_at = 0.0
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def alive(self, status: str = "") -> None:
        """Call it from the loop whose hanging should lead to a restart."""
        if self.interval and time.monotonic() - self._fed_at >= self.interval / 2:
            self._fed_at = time.monotonic()
            self._send("WATCHDOG=1")
        if status != self._status:
            self._status = status
            self._send(f"STATUS={' '.join(status.split())}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, message: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
