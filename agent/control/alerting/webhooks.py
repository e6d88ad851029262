"""Posts notices. A webhook's path is a secret, so it is neither stored nor printed."""

import base64
import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import aiohttp
import msgspec
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from agent.control.alerting.notices import Notice, for_slack
from agent.net.addresses import explain, is_loopback

TIMEOUT = 10.0
_MAX_RETRY_AFTER = 3600.0
# The same notice would be rejected again, and would hold up those behind it.
_BAD_NOTICE, _TRIES_IF_BAD = (400, 413, 422), 3
# Slack answers so if the webhook or its channel has been removed or restricted.
_SLACK_PERMANENT = (403, 404, 410)


class Failure(NamedTuple):
    reason: str
    status: int | None = None
    # The seconds that the receiver asked us to wait.
    retry_after: float = 0.0


class Webhook(NamedTuple):
    url: str
    is_slack: bool = False

    @property
    def key(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()

    async def post(self, notice: Notice) -> Failure | None:
        body = for_slack(notice) if self.is_slack else notice
        return await post_json(self.url, body, {"Idempotency-Key": notice.id})

    def should_give_up(self, failure: Failure, attempts: int) -> bool:
        is_permanent = self.is_slack and failure.status in _SLACK_PERMANENT
        return is_permanent or (failure.status in _BAD_NOTICE and attempts >= _TRIES_IF_BAD)


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


async def post_json(url: str, body: object, headers: Mapping[str, str] = {}) -> Failure | None:
    data, headers = msgspec.json.encode(body), {"Content-Type": "application/json", **headers}
    url, credentials = _split_credentials(url)
    if credentials is not None:
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    try:
        async with (
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=not is_loopback(host_of(url))
            ) as session,
            session.post(url, data=data, headers=headers, allow_redirects=False) as reply,
        ):
            status, retry_after = reply.status, reply.headers.get("Retry-After", "")
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        return Failure(explain(error))
    return None if 200 <= status < 300 else Failure(f"HTTP {status}", status, _seconds(retry_after))


def _split_credentials(url: str) -> tuple[str, bytes | None]:
    """aiohttp would encode a password in Latin-1, and servers expect UTF-8."""
    parts = urlsplit(url)
    credentials, at_sign, host = parts.netloc.rpartition("@")
    if not at_sign:
        return url, None
    user, _, password = os.fsencode(credentials).partition(b":")
    return parts._replace(netloc=host).geturl(), unquote_to_bytes(user + b":" + password)


def _seconds(retry_after: str) -> float:
    try:
        return min(Retry().parse_retry_after(retry_after), _MAX_RETRY_AFTER)
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
