"""TCP sockets and addresses, read from /proc so that any network namespace can be seen."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

IpAddress = IPv4Address | IPv6Address
_LISTEN = "0A"
# By the length of an address with its port, as the kernel prints it.
_FAMILIES = {13: socket.AF_INET, 37: socket.AF_INET6}


class Listener(NamedTuple):
    address: IpAddress
    port: int
    inode: int
    # An IPv6 socket can also listen on an IPv4 address.
    family: socket.AddressFamily = socket.AF_INET


class Route(NamedTuple):
    network: IPv4Network
    # None if the network is directly attached.
    gateway: IPv4Address | None
    interface: str


def listeners(pid: int | str = "self") -> list[Listener]:
    """All listening sockets in this process's network namespace."""
    return [
        Listener(*_endpoint(row[1]), int(row[9]), _FAMILIES[len(row[1])])
        for row in _tcp_rows(pid, f" {_LISTEN} ")
        if row[3] == _LISTEN
    ]


def has_connection(pid: int, port: int, client_port: int) -> bool:
    """Whether a client on `client_port` is connected to `port` in this process's namespace."""
    rows = _tcp_rows(pid, f":{client_port:04X} ")
    return any((_endpoint(row[1])[1], _endpoint(row[2])[1]) == (port, client_port) for row in rows)


def socket_inodes(pid: int) -> dict[int, str]:
    """The inode of each socket that the process holds, with its link in /proc.

    Raises OSError if the process has ended or belongs to another user.
    """
    inodes = {}
    with os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                target = os.readlink(entry.path)  # noqa: PTH115
                if target.startswith("socket:["):
                    inodes[int(target[8:-1])] = entry.path
    return inodes


def local_host(listener: Listener) -> str:
    """The address at which a client in the same namespace reaches the listener."""
    if not listener.address.is_unspecified:
        return str(listener.address)
    # Where IPv6 is switched off, a socket on "::" still accepts IPv4.
    has_ipv6 = any(line.startswith(f"{1:032x}") for line in _lines("self", "if_inet6"))
    return "::1" if listener.address.version == 6 and has_ipv6 else "127.0.0.1"


def by_preference(listener: Listener) -> tuple[bool, int, int]:
    """A sort key that puts first what loopback reaches, and IPv4 before IPv6."""
    address = listener.address
    return not (address.is_loopback or address.is_unspecified), address.version, int(address)


def own_addresses(pid: int | str = "self") -> set[IPv4Address]:
    """The IPv4 addresses of this process's network namespace, without loopback."""
    found, last = set(), ""
    for line in _lines(pid, "fib_trie"):
        if line.split() == ["/32", "host", "LOCAL"]:
            found.add(IPv4Address(last))
        elif "|--" in line:
            last = line.split()[-1]
    return {address for address in found if not address.is_loopback}


def routes(pid: int | str = "self") -> list[Route]:
    rows = [line.split() for line in _lines(pid, "route")][1:]
    return [
        Route(
            IPv4Network((_packed(row[1]), int(row[7], 16).bit_count())),
            IPv4Address(_packed(row[2])) if int(row[2], 16) else None,
            row[0],
        )
        for row in rows
    ]


def _tcp_rows(pid: int | str, containing: str) -> Iterator[list[str]]:
    for table in ("tcp", "tcp6"):
        yield from (line.split() for line in _lines(pid, table) if containing in line)


def _lines(pid: int | str, table: str) -> Iterator[str]:
    with contextlib.suppress(OSError), Path(f"/proc/{pid}/net/{table}").open() as file:
        yield from file


def _endpoint(text: str) -> tuple[IpAddress, int]:
    host, _, port = text.partition(":")
    address = ip_address(_packed(host))
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)


def _packed(text: str) -> bytes:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words = (int(text[start : start + 8], 16) for start in range(0, len(text), 8))
    return b"".join(word.to_bytes(4, sys.byteorder) for word in words)
