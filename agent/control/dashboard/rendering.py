"""Turns a template into a page."""

import functools
import re
import time
from importlib import resources
from pathlib import Path

import jinja2
from aiohttp import web

from agent.analysis.health.verdict import NEEDS_ACTION
from agent.control.fleet.times import period_of, timestamp
from agent.render import charts, formatting
from agent.schema import hardware

PLOTLY = resources.files("plotly").joinpath(charts.SCRIPT)
STATIC = Path(__file__).with_name("static")
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("agent.control.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _tone(state: str) -> str:
    if state == "degraded":
        return "warn"
    if state in (*NEEDS_ACTION, "duplicate_id", "fatal", "too_few_workers", "failing"):
        return "bad"
    if state in ("stopped", "unknown", "retired", "asleep", "ended"):
        return "idle"
    return {"ok": "good", "done": "good", "calibrating": "busy", "loading": "busy"}.get(
        state, "warn"
    )


def _or_unknown(pattern: str, value: float | None) -> str:
    return formatting.UNKNOWN if value is None else pattern.format(value)


def _percent(share: float | None) -> str:
    """A share above zero never reads as 0%."""
    return "<1%" if share and 0 < share < 0.005 else _or_unknown("{:.0%}", share)


@functools.cache
def _plotly_style_ids() -> list[str]:
    """Plotly adds inline styles for maps, which our policy forbids, unless their ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', PLOTLY.read_text("utf-8"))


_templates.filters.update(
    period=period_of,
    words=lambda name: name.replace("_", " "),
    counted=lambda count, noun: f"{formatting.number(count)} {noun}{'s' * (count != 1)}",
    duration=formatting.duration,
    number=formatting.number,
    percent=_percent,
    dollars=functools.partial(_or_unknown, "${:,.2f}"),
    tone=_tone,
    moment=timestamp,
)
_templates.globals.update(
    formatting=formatting,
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
