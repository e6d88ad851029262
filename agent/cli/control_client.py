"""Reads from the control server's API for a command."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, TypeVar
from urllib.parse import urlencode

import msgspec

from agent import secrets
from agent.errors import CommandError, UsageError
from agent.net.addresses import explain
from agent.net.http import HttpClient
from agent.options import Option, http_url
from parsers.redact import printable

ControlUrl = Annotated[str, Option("The control server's address.", "URL", http_url)]
_Shape = TypeVar("_Shape")
_TOKENS = f"{secrets.READ_TOKEN} or {secrets.ADMIN_TOKEN}"


class _Refusal(msgspec.Struct):
    error: str


def fetch(
    url: str,
    route: str,
    shape: type[_Shape],
    ca_file: str | None,
    query: Mapping[str, object] | None = None,
    timeout: float = 10.0,
) -> _Shape:
    """Return the answer of a route such as "/fleet". What is None in `query` is left out."""
    token = secrets.read_secret(secrets.READ_TOKEN) or secrets.read_secret(secrets.ADMIN_TOKEN)
    if token is None:
        raise UsageError(f"Set {_TOKENS} to the control server's token.")
    given = {name: value for name, value in (query or {}).items() if value is not None}
    client = HttpClient(url, timeout=timeout, token=token, ca_file=ca_file)
    try:
        with contextlib.closing(client):
            reply = client.get(f"/api/v1{route}?{urlencode(given, errors='replace')}")
    except OSError as error:
        raise CommandError(
            f"Cannot reach the control server at {url}: {explain(error)}."
        ) from error
    status = reply.status
    if status in (401, 403):
        raise CommandError(
            f"The control server rejected the token (HTTP {status}). Check {_TOKENS}."
        )
    if status == 429 or status >= 500:
        raise CommandError(f"The control server at {url} returned HTTP {status}.")
    try:
        if status == 200:
            return msgspec.json.decode(reply.body, type=shape)
        raise UsageError(printable(msgspec.json.decode(reply.body, type=_Refusal).error))
    except msgspec.DecodeError as error:
        older = ", or is of an earlier release" if status == 404 else ""
        raise CommandError(
            f"{url} is not a control server (HTTP {status}){older}. Check --control-url."
        ) from error
