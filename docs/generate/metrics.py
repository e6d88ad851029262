"""The reference page of the metrics, and of the figures in the control server's history."""

from collections.abc import Sequence
from typing import Any

from agent.control.api import metrics as server
from agent.render.prometheus import Metric
from agent.schema.figures import FIGURES
from agent.sidecar import metrics as sidecar

PAGE = """\
# Metrics

<!-- Generated from the code by `make docs`. Edit the code, not this page. -->

A metric whose value is not known is left out.

## The sidecar

{sidecar}
## The control server

{server}
## Figures in the history

The control server keeps these for each minute, and [its API](server-api.md) returns them in
`figures`, together with `latency`.

| Name | Meaning | Chart |
|---|---|---|
{history}"""


def render() -> str:
    """Return the page."""
    history = "".join(
        f"| `{figure.history.name}` | {figure.help} | {figure.history.chart or ''} |\n"
        for figure in FIGURES
        if figure.history
    )
    return PAGE.format(
        sidecar=_table(sidecar.METRICS), server=_table(server.METRICS), history=history
    )


def _table(metrics: Sequence[Metric[Any]]) -> str:
    table = "| Name | Type | Labels | Meaning |\n|---|---|---|---|\n"
    for metric in metrics:
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        table += f"| `enginewatch_{metric.name}` | {metric.kind} | {labels} | {metric.help} |\n"
    return table
