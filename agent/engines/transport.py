"""One HTTP request with a deadline and a size limit on its whole reply.

A time-out in requests applies to each read, so a server that drips bytes would never time out.
"""

import contextlib
import functools
import http.client
import io
import os
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

MAX_REPLY = 8 * 1024 * 1024
# Further CA certificates to trust. `--ca-file` sets the first, so that child processes see it.
CA_VARIABLES = ("ENGINEWATCH_CA_FILE", "REQUESTS_CA_BUNDLE")
# The server's port and ours, for each connection that has yet to be seen in the TCP table.
_own_connections = deque[tuple[int, int]](maxlen=256)


class Response(NamedTuple):
    status: int
    body: bytes


class TooLargeError(http.client.HTTPException):
    strerror = f"its reply is larger than {MAX_REPLY // 2**20} MiB"


@functools.cache
def tls_context(*, verify: bool = True) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    import certifi

    context.load_default_certs()
    for path in filter(None, (certifi.where(), *map(os.environ.get, CA_VARIABLES))):
        with contextlib.suppress(OSError):  # the handshake will then say what is not trusted
            context.load_verify_locations(path)
    return context


def claim_connection(port: int, client_port: int) -> bool:
    """Whether this process made the connection. True only once, since a port is used again."""
    try:
        _own_connections.remove((port, client_port))
    except ValueError:
        return False
    return True


def request(
    url: str, body: bytes | None, headers: Mapping[str, str], timeout: float, *, verify: bool
) -> Response:
    """Raises OSError or HTTPException. It follows no redirect and uses no proxy."""
    parts, deadline = urlsplit(url), time.monotonic() + timeout
    connection = (
        http.client.HTTPSConnection(
            parts.netloc, timeout=timeout, context=tls_context(verify=verify)
        )
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=timeout)
    )
    with contextlib.closing(connection):
        method = "GET" if body is None else "POST"
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        connection.connect()
        _own_connections.append((connection.port, connection.sock.getsockname()[1]))
        connection.request(method, target, body, {**headers, "Connection": "close"})
        reader: Any = _DeadlineReader(connection.sock, deadline)
        with http.client.HTTPResponse(reader, method=method) as response:
            response.begin()
            if (response.length or 0) > MAX_REPLY:
                raise TooLargeError
            content = bytearray()
            while piece := response.read(65536):
                content += piece
            return Response(response.status, bytes(content))


class _DeadlineReader(io.RawIOBase):
    """Stands in for the socket of an HTTPResponse."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection, self._deadline, self._received = connection, deadline, 0

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(left)
        count = self._connection.recv_into(buffer)
        self._received += count
        if self._received > MAX_REPLY:
            raise TooLargeError
        return count
