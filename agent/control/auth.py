"""Two tokens: a sidecar's may only report, and the admin's may only read."""

import hashlib
import hmac
from typing import NamedTuple

from aiohttp import web

_COOKIE_DAYS = 30


class Tokens(NamedTuple):
    report: str
    admin: str

    def _derived(self, purpose: str) -> str:
        return hmac.new(self.admin.encode(), purpose.encode(), hashlib.sha256).hexdigest()

    @property
    def _cookie_name(self) -> str:
        # Cookies ignore ports, so two servers on one host need two names.
        return f"enginewatch-{self._derived('name')[:8]}"

    def role_of(self, request: web.Request) -> str | None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        roles = self._asdict().items()
        return next((role for role, token in roles if _same(given.strip(), token)), None)

    def is_admin(self, given: str) -> bool:
        return _same(given.strip(), self.admin)

    def is_signed_in(self, request: web.Request) -> bool:
        cookie = request.cookies.get(self._cookie_name, "")
        return _same(cookie, self._derived("session")) or self.role_of(request) == "admin"

    def sign_in(self, request: web.Request, response: web.StreamResponse) -> None:
        """The cookie opens the pages only, and the token cannot be had from it."""
        response.set_cookie(
            self._cookie_name,
            self._derived("session"),
            max_age=_COOKIE_DAYS * 86400,
            httponly=True,
            samesite="Lax",
            secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
        )


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
