"""Posts notices. A webhook's path is a secret, so it is neither stored nor printed."""

import hashlib
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from agent.control.alerting.notices import Notice, for_slack
from agent.core.network import explain, is_loopback

TIMEOUT = 10.0


class Failure(NamedTuple):
    words: str
    # The same notice would be refused again, and would hold up those behind it.
    is_final: bool = False


class Webhook(NamedTuple):
    url: str
    is_slack: bool = False

    @property
    def key(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    async def post(self, notice: Notice) -> Failure | None:
        body = msgspec.json.encode(for_slack(notice) if self.is_slack else notice)
        headers = {"Content-Type": "application/json", "Idempotency-Key": notice.id}
        try:
            async with (
                aiohttp.ClientSession(
                    timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=not is_loopback(self.host)
                ) as session,
                session.post(self.url, data=body, headers=headers, allow_redirects=False) as reply,
            ):
                status = reply.status
        except (aiohttp.ClientError, OSError) as error:
            return Failure(explain(error))
        return None if 200 <= status < 300 else Failure(f"HTTP {status}", status in (400, 413, 422))
