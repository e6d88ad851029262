"""Results and comparisons as CSV and as one HTML file."""

import csv
import io
from collections.abc import Iterator, Sequence

import msgspec

from agent.loadtest.bench.compare import Comparison, Result
from agent.loadtest.generator.results import BenchResult, BenchRun, title_of
from agent.render import charts, describe
from agent.render.pages import render
from agent.schema.calibration import Run

_LATENCIES = ("ttft", "tpot", "itl", "e2e")


def as_csv(result: BenchResult) -> str:
    """A row for each run, and a column for each figure that any run has."""
    rows = [dict(_flattened(msgspec.to_builtins(run))) for run in result.runs]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_html(result: BenchResult) -> str:
    figures = _figures(result.runs)
    return render(
        "bench.html", figures=figures, result=result, latencies=_LATENCIES, title_of=title_of
    )


def comparison_as_html(comparison: Comparison, before: Result, after: Result) -> str:
    results: dict[str, Sequence[Run]] = {"before": before.runs, "after": after.runs}
    served = {
        name: sorted((run for run in runs if run.throughput), key=_load)
        for name, runs in results.items()
    }
    figures = {}
    if first := next((run for runs in served.values() for run in runs), None):
        curves = {name: [(_load(r), r.throughput) for r in runs] for name, runs in served.items()}
        figures["Throughput"] = charts.lines(curves, _axis(first), first.unit)
        for latency in filter(lambda name: getattr(first, name), _LATENCIES):
            curves = {
                name: [(_load(r), describe.percentile(getattr(r, latency), 95)) for r in runs]
                for name, runs in served.items()
            }
            title = f"{describe.RUN_LATENCY_TITLES[latency]}, p95"
            figures[title] = charts.lines(curves, _axis(first), "seconds")
    return render("comparison.html", figures=figures, comparison=comparison)


def _flattened(document: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _figures(runs: list[BenchRun]) -> dict[str, charts.Figure]:
    served = sorted((run for run in runs if run.throughput), key=_load)
    if not served:
        return {}
    unit = served[0].unit
    axis = _axis(served[0])
    throughput = {unit: [(_load(run), run.throughput) for run in served]}
    figures = {"Throughput": charts.lines(throughput, axis, unit)}
    for name in _LATENCIES:
        curves = {
            f"p{p}": [
                (run.throughput or 0, describe.percentile(getattr(run, name), p)) for run in served
            ]
            for p in (50, 95, 99)
        }
        if any(getattr(run, name) for run in served):
            figures[describe.RUN_LATENCY_TITLES[name]] = charts.lines(curves, unit, "seconds")
    return figures


def _axis(run: Run) -> str:
    if isinstance(run, BenchRun) and run.time_scale:
        return "speed of replay"
    return "concurrency" if run.concurrency else "requests/s offered"


def _load(run: Run) -> float:
    if isinstance(run, BenchRun) and run.time_scale:
        return 1 / run.time_scale
    return run.concurrency or run.rate or run.requests_per_second or 0
