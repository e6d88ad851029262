"""The one Jinja environment, for the dashboard and for the reports that are one file."""

import functools
import re
from importlib import resources
from pathlib import Path

import jinja2

from agent.render import describe, units
from agent.schema.hardware import engine_gpus
from agent.schema.health import traits_of

PLOTLY = resources.files("plotly").joinpath("package_data/plotly.min.js")
STATIC = Path(__file__).with_name("static")


def _static(name: str) -> str:
    """Return the text of a style sheet or a script, for a report that holds its own."""
    return (PLOTLY if name == "plotly.js" else STATIC / name).read_text("utf-8")


@functools.cache
def _plotly_style_ids() -> list[str]:
    """Plotly adds inline styles for maps, which our policy forbids, unless their ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', _static("plotly.js"))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("agent.render"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    period=units.period_of,
    words=lambda name: name.replace("_", " "),
    counted=units.plural,
    duration=units.duration,
    latency=describe.describe_latency,
    number=units.number,
    percent=units.percent,
    dollars=units.dollars,
    tone=lambda label: traits_of(label).tone,
    moment=units.timestamp,
)
_templates.globals.update(
    units=units,
    describe=describe,
    engine_gpus=engine_gpus,
    static=_static,
    plotly_style_ids=_plotly_style_ids,
)


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)
