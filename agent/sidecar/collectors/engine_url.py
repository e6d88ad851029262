"""The collector of the address at which a router can reach the engine."""

import contextlib
import socket
from urllib.parse import urlsplit

from agent.host import machine
from agent.net.addresses import Address, is_loopback
from agent.sidecar.collectors.collector import Collector, Focus

_INTERVAL = 300.0


class EngineUrlCollector(Collector[str]):
    name = "engine_url"
    is_awaited = False
    _known: tuple[object, str | None] = (None, None)

    def collect(self, focus: Focus) -> str | None:
        if self.settings.advertise_engine_url or focus.url is None:
            return self.settings.advertise_engine_url
        engine = (focus.url, focus.process)
        if self._known[0] != engine:
            self._known = engine, self._seen_from_outside(focus.url)
        return self._known[1]

    def interval(self, focus: Focus) -> float:
        return _INTERVAL

    def _seen_from_outside(self, url: str) -> str:
        """Replace loopback by this machine's address, if the engine listens on all of them."""
        parts = urlsplit(url)
        if not (parts.port and is_loopback(parts.hostname or "")):
            return url
        listener, _ = machine.listener_at(parts.port, parts.hostname)
        if listener is None or not listener.address.is_unspecified:
            return url
        return parts._replace(netloc=str(Address(self._own_host(), parts.port))).geturl()

    def _own_host(self) -> str:
        if advertised := urlsplit(self.settings.advertise_url or "").hostname:
            return advertised
        if server := urlsplit(self.settings.control_url or "").hostname:
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
                route.connect((server, 9))  # which only looks up the route, and sends nothing
                return str(route.getsockname()[0])
        return socket.gethostname()
