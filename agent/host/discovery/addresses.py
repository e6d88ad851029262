"""Finds the socket on which an engine serves, and an address that reaches it from here."""

import contextlib
import socket
import time
from collections.abc import Sequence
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from agent.host import sockets
from agent.host.discovery.commands import Binding
from agent.host.discovery.processes import shares_namespace
from agent.host.sockets import Listener
from agent.net.addresses import Address

_CONNECT_TIMEOUT = 0.5
_RETRY_AFTER = 30.0
# Those of OVN-Kubernetes and of Kube-OVN.
_POD_SWITCH_PORTS = ("ovn-k8s-mp0", "ovn0")
_NOT_LISTENING = "It does not listen on its port yet."
_UNREACHABLE = (
    "It is in another network namespace, and no address reaches it from here. "
    "Run the sidecar in that namespace, or give --engine-url."
)


class Endpoint(NamedTuple):
    url: str | None = None
    problem: str | None = None
    port: int | None = None


class AddressFinder:
    """Remembers what it has checked, so that repeated scans do not connect again."""

    def __init__(self) -> None:
        self._listeners: dict[int, list[Listener]] = {}
        # By the socket's inode: the address that reaches it, or None, and when it was checked.
        self._checked: dict[int, tuple[str | None, float]] = {}

    def begin_scan(self) -> None:
        alive = {each.inode for listeners in self._listeners.values() for each in listeners}
        self._checked = {inode: each for inode, each in self._checked.items() if inode in alive}
        self._listeners = {}

    def find(self, tree: Sequence[int], binding: Binding) -> Endpoint:
        """`tree` begins with the engine. Raises OSError if that process cannot be read."""
        listener = self._api_listener(tree, binding)
        if listener is None:
            return Endpoint(problem=_NOT_LISTENING)
        is_here = shares_namespace(tree[0], "net")
        host = sockets.local_host(listener) if is_here else self._from_outside(tree[0], listener)
        if host is None:
            return Endpoint(problem=_UNREACHABLE, port=listener.port)
        scheme = "https" if binding.uses_tls else "http"
        return Endpoint(f"{scheme}://{Address(host, listener.port)}", port=listener.port)

    def _api_listener(self, tree: Sequence[int], binding: Binding) -> Listener | None:
        """Engines also listen for their own workers and for metrics, so the port must match."""
        namespace = Path(f"/proc/{tree[0]}/ns/net").stat().st_ino
        if namespace not in self._listeners:
            self._listeners[namespace] = sorted(
                sockets.listeners(tree[0]), key=sockets.by_preference
            )
        listeners, own = self._listeners[namespace], sockets.socket_inodes(tree[0])
        on_port = [each for each in listeners if each.port in (binding.port, binding.older_port)]
        for pid in tree if on_port else ():
            with contextlib.suppress(OSError):
                held = own if pid == tree[0] else sockets.socket_inodes(pid)
                if found := next((each for each in on_port if each.inode in held), None):
                    return found
        others = [each for each in listeners if each.inode in own]
        is_clear = binding.may_differ and len({each.port for each in others}) == 1
        return others[0] if is_clear else None

    def _from_outside(self, pid: int, listener: Listener) -> str | None:
        host, checked_at = self._checked.get(listener.inode, (None, -_RETRY_AFTER))
        if host is None and time.monotonic() >= checked_at + _RETRY_AFTER:
            linked = map(str, _linked_addresses(pid, listener))
            host = next((each for each in linked if _arrives(pid, each, listener.port)), None)
            self._checked[listener.inode] = host, time.monotonic()
        return host


def _linked_addresses(pid: int, listener: Listener) -> list[IPv4Address]:
    """The listener's addresses that are routed straight into its namespace.

    A container's private address may also be that of another machine, which must not be contacted.
    """
    ours, our_routes = sockets.own_addresses(), sockets.routes()
    we_are_its_gateway = any(route.gateway in ours for route in sockets.routes(pid))
    found = []
    for address in sorted(sockets.own_addresses(pid) - ours):
        matching = [route for route in our_routes if address in route.network]
        route = max(matching, key=lambda each: each.network.prefixlen, default=None)
        is_served = listener.address.is_unspecified or listener.address == address
        if route is None or not is_served or not route.network.prefixlen:
            continue
        is_direct = route.gateway is None or route.gateway in ours
        # A bridge such as Docker's, a route to one pod as most of Kubernetes' network plugins
        # add, or the node's own port on its pods' switch.
        leads_to_pods = route.network.prefixlen == 32 or route.interface in _POD_SWITCH_PORTS
        if is_direct and (we_are_its_gateway or leads_to_pods):
            found.append(address)
    return found


def _arrives(pid: int, host: str, port: int) -> bool:
    """Connects without sending anything, and looks for the connection at the engine's end."""
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT) as connection:
            return sockets.has_connection(pid, port, connection.getsockname()[1])
    except OSError:
        return False
