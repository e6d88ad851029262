"""An engine's reported address, which ends up in load balancers' configuration."""

import functools
import ipaddress
import re

_MAX_URL = 400
# http://10.0.0.7:8000, https://gpu-7.example/v1 or http://[fd00::7]:8000
_URL = re.compile(
    r"(?P<scheme>https?)://"
    r"(?P<host>[A-Za-z0-9_][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
    r"(?:/[A-Za-z0-9._~/-]*)?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}


def checked_url(url: str | None) -> str | None:
    """Return the URL if it is a plain address, with no password, query or special character."""
    return url if url and len(url) <= _MAX_URL and host_and_port(url) else None


@functools.lru_cache(maxsize=32_768)
def host_and_port(url: str) -> str | None:
    if not (match := _URL.fullmatch(url)):
        return None
    host = match["host"]
    port = int(match["port"] or _DEFAULT_PORTS[match["scheme"]])
    # nginx reads "unix:80" as the path of a socket.
    if host.lower() == "unix" or not 0 < port < 65536:
        return None
    try:
        if host.startswith("["):
            ipaddress.IPv6Address(host[1:-1])
        elif host.replace(".", "").isdigit():
            ipaddress.IPv4Address(host)
    except ValueError:
        return None
    return f"{host}:{port}"
