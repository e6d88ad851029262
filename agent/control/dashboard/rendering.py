"""Turns a template into a page."""

import functools
import re
import time
from importlib import resources
from pathlib import Path

import jinja2
from aiohttp import web

from agent.render import charts, describe, units
from agent.render.units import period_of, timestamp
from agent.schema import hardware
from agent.schema.health import traits_of

PLOTLY = resources.files("plotly").joinpath(charts.SCRIPT)
STATIC = Path(__file__).with_name("static")
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("agent.control.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _dollars(amount: float | None) -> str:
    return units.UNKNOWN if amount is None else f"${amount:,.2f}"


@functools.cache
def _plotly_style_ids() -> list[str]:
    """Plotly adds inline styles for maps, which our policy forbids, unless their ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', PLOTLY.read_text("utf-8"))


_templates.filters.update(
    period=period_of,
    words=lambda name: name.replace("_", " "),
    counted=units.plural,
    duration=units.duration,
    number=units.number,
    percent=units.percent,
    dollars=_dollars,
    tone=lambda label: traits_of(label).tone,
    moment=timestamp,
)
_templates.globals.update(
    units=units,
    describe=describe,
    engine_gpus=hardware.engine_gpus,
    plotly_style_ids=_plotly_style_ids,
)
CSRF_TOKEN, ROLE = web.RequestKey("csrf_token", str), web.RequestKey("role", str)


def page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    text = _templates.get_template(template).render(
        url=request.rel_url.without_query_params("token"),
        is_get=request.method == "GET",
        csrf=request.get(CSRF_TOKEN),
        role=request.get(ROLE),
        can_manage=request.get(ROLE) == "admin",
        **{"now": time.time(), "is_report": False, **values},
    )
    return web.Response(text=text, status=status, content_type="text/html")
