"""Signing in. The cookie is signed with the admin token, so any replica can check it."""

import functools
import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from agent.control.auth import bearer_of, count_wrong_token, is_same
from agent.control.context import CONTEXT
from agent.control.dashboard.rendering import CSRF_TOKEN, page

routes = web.RouteTableDef()
_Handler = Callable[[web.Request], Awaitable[web.Response]]
_SECONDS = 30 * 86400


def signed_in(handler: _Handler) -> _Handler:
    """A POST must also carry its session's CSRF token."""

    @functools.wraps(handler)
    async def guarded(request: web.Request) -> web.Response:
        admin, link = request.app[CONTEXT].settings.tokens.admin, request.query.get("token")
        is_reading = request.method != "POST"
        is_new = is_reading and link is not None and is_same(link, admin)
        session = _new_session(request) if is_new else _session_of(request)
        if session is None and not (is_reading and is_same(bearer_of(request), admin)):
            if link is not None or bearer_of(request):
                count_wrong_token(request)
            return page(request, "sign_in.html", 401, refused=link is not None)
        request[CSRF_TOKEN] = _signed(request, f"csrf {session}") if session else ""
        if not (
            is_reading or is_same(str((await request.post()).get("csrf")), request[CSRF_TOKEN])
        ):
            return page(request, "problem.html", 403, problem="That form is not of this session.")
        response = await handler(request)
        if is_new and session:
            _set_cookie(request, response, session)
        return response

    return guarded


def see(path: str) -> web.Response:
    return web.Response(status=303, headers={"Location": path})


@routes.post("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    given = str((await request.post()).get("token", ""))
    if not is_same(given, request.app[CONTEXT].settings.tokens.admin):
        count_wrong_token(request)
        return page(request, "sign_in.html", 401, refused=True)
    wanted = request.query.get("next", "/")
    is_ours = wanted.startswith("/") and wanted[1:2] not in ("/", "\\") and wanted.isprintable()
    _set_cookie(request, response := see(wanted if is_ours else "/"), _new_session(request))
    return response


@routes.post("/sign-out")
@signed_in
async def sign_out(request: web.Request) -> web.Response:
    (response := see("/")).del_cookie(_cookie_name(request))
    return response


def _signed(request: web.Request, text: str) -> str:
    key = request.app[CONTEXT].settings.tokens.admin.encode()
    return hmac.new(key, text.encode(errors="replace"), hashlib.sha256).hexdigest()


def _cookie_name(request: web.Request) -> str:
    # Cookies ignore ports, so two servers on one host need two names.
    return f"enginewatch-{_signed(request, 'name')[:8]}"


def _new_session(request: web.Request) -> str:
    claim = f"{int(time.time()) + _SECONDS}-{secrets.token_hex(8)}"
    return f"{claim}.{_signed(request, f'session {claim}')}"


def _session_of(request: web.Request) -> str | None:
    cookie = request.cookies.get(_cookie_name(request), "")
    claim, _, signature = cookie.partition(".")
    is_genuine = is_same(signature, _signed(request, f"session {claim}"))
    return cookie if is_genuine and int(claim.partition("-")[0]) > time.time() else None


def _set_cookie(request: web.Request, response: web.Response, session: str) -> None:
    """It opens the pages only, and the token cannot be had from it."""
    response.set_cookie(
        _cookie_name(request),
        session,
        max_age=_SECONDS,
        httponly=True,
        samesite="Lax",
        secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
    )
