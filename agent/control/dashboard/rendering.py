"""Answers a request with a page."""

import time

from aiohttp import web

from agent.render.pages import render

CSRF_TOKEN = web.RequestKey("csrf_token", str)
ROLE = web.RequestKey("role", str)


def page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    text = render(
        template,
        url=request.rel_url.without_query_params("token"),
        is_get=request.method == "GET",
        csrf=request.get(CSRF_TOKEN),
        role=request.get(ROLE),
        can_manage=request.get(ROLE) == "admin",
        **{"now": time.time(), "is_report": False, **values},
    )
    return web.Response(text=text, status=status, content_type="text/html")
