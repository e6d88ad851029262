"""The one Jinja environment, for the dashboard and for the reports that are one file."""

import functools
import re
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from agent.render import describe, time_charts, units
from agent.schema.hardware import engine_gpus
from agent.schema.health import traits_of

PLOTLY = resources.files("plotly").joinpath("package_data/plotly.min.js")
STATIC = Path(__file__).with_name("static")
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# Up to 20 characters: a whole folder or file name, or else as many words of it as fit.
_PIECE_OF_NAME = re.compile(r"[^/]{0,20}/|[^/]{1,20}\Z|[^/]{0,19}[-_. ]|[^/]{1,20}")


def _static(name: str) -> str:
    """Return the text of a style sheet or a script, for a report that holds its own."""
    return (PLOTLY if name == "plotly.js" else STATIC / name).read_text("utf-8")


@functools.cache
def _plotly_style_ids() -> list[str]:
    """Plotly adds inline styles for maps, which our policy forbids, unless their ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', _static("plotly.js"))


def _prose(text: str) -> Markup:
    """Return the text with its flags set apart, since a line must not break inside one."""
    return Markup(_FLAG.sub(r'<code class="flag">\g<0></code>', str(escape(text))))


def _name(text: str) -> Markup:
    """Return the name of a model or a worker, so that it wraps only between its parts."""
    whole = Markup('<span class="whole">{}</span>')
    pieces = _PIECE_OF_NAME.findall(text)
    # A browser would also break a line after a hyphen.
    return Markup("<wbr>").join(whole.format(each) if "-" in each else each for each in pieces)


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
    rfc3339=units.rfc3339,
    prose=_prose,
    name=_name,
    bands=time_charts.as_data,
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
