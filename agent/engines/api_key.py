"""The engine's API key, and the one server that may have it."""

import os

import msgspec


class ApiKey(msgspec.Struct, frozen=True):
    value: str
    # For a server that we found ourselves: the link in /proc to its listening socket, and where
    # that link leads. Once the socket is closed, any program can take its port.
    socket: tuple[str, str] | None = None

    def __repr__(self) -> str:
        return "ApiKey(...)"


def auth_headers(key: ApiKey | None) -> dict[str, str]:
    """Call it for each request."""
    if key is None or (key.socket and not _is_open(*key.socket)):
        return {}
    return {"Authorization": f"Bearer {key.value}"}


def _is_open(link: str, target: str) -> bool:
    try:
        return os.readlink(link) == target  # noqa: PTH115
    except OSError:
        return False
