"""Answers a request with a page."""

import time
from collections.abc import Mapping

from aiohttp import web
from sqlalchemy import Connection
from yarl import URL

from agent.control.context import CONTEXT
from agent.control.dashboard import periods
from agent.control.dashboard.periods import Period
from agent.control.dashboard.snapshots import SNAPSHOTS
from agent.control.storage import series
from agent.render.pages import render

CSRF_TOKEN = web.RequestKey("csrf_token", str)
ROLE = web.RequestKey("role", str)


def page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    url = request.rel_url.without_query_params("token")

    def showing(period: Mapping[str, str]) -> URL:
        return url.without_query_params(*periods.PARAMETERS, "page").update_query(period)

    text = render(
        template,
        url=url,
        showing=showing,
        around=periods.around,
        is_get=request.method == "GET",
        csrf=request.get(CSRF_TOKEN),
        role=request.get(ROLE),
        can_manage=request.get(ROLE) == "admin",
        problem_count=request.app[SNAPSHOTS].problem_count() if ROLE in request else 0,
        **{"now": time.time(), "is_report": False, **values},
    )
    return web.Response(text=text, status=status, content_type="text/html")


def period_of_models(connection: Connection, request: web.Request, now: float) -> Period:
    """Return the period that a page about models or the fleet shows."""
    asked = periods.asked_for(request.query, now)
    return asked or periods.fitting(series.beginning(connection), "6h", now)


def grid_of(request: web.Request, period: Period, now: float) -> series.Grid:
    history_days = request.app[CONTEXT].settings.history_days
    return series.grid_for(period.start, period.end, now, history_days)
