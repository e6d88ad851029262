"""The table of workers: its columns, filters and order, on the page and as CSV."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from agent.control.fleet.views import WorkerView, by_urgency, natural_key
from agent.control.incidents.records import FleetIncident
from agent.render.spreadsheet import csv_of
from agent.render.units import duration, percent, period_of, rfc3339
from agent.schema import figures
from agent.schema.health import HealthState
from agent.schema.histogram import Latency

_ROWS_PER_PAGE = 100
# A higher share of failed requests is shown in red.
_TOLERATED_FAILURES = 0.01
_TEXT_STYLES = {"id": "name", "health": "states", "engine": "name wide", "model": "name"}


class Column(NamedTuple):
    title: str
    read: Callable[[WorkerView], Any]
    # The macro in cells.html that shows the value. Without one, only the CSV has the column.
    cell: str | None
    # What a figure covers. It is the heading above the column's own.
    period: str = ""
    help: str = ""
    # Returns a sentence if the worker's figure misses its limit.
    missed: Callable[[WorkerView], str | None] = lambda worker: None

    def value(self, worker: WorkerView) -> Any:
        """Return what is sorted by and saved. Of a latency, that is its p95."""
        found = self.read(worker)
        return found.p95 if isinstance(found, Latency) else found

    @property
    def style(self) -> str:
        return _TEXT_STYLES.get(self.cell or "", "n")

    @property
    def is_minor(self) -> bool:
        """Whether a phone leaves it out, unless the table is sorted by it."""
        return self.period in ("Calibrated", "Estimated", "All time") or self.cell == "age"

    @property
    def label(self) -> str:
        """On a phone a row is a card, and each figure stands under its own label."""
        return ", ".join(filter(None, (self.title, self.period.lower())))


class Selection(NamedTuple):
    workers: list[WorkerView]
    query: Mapping[str, str]
    # The last day's, which a search also looks in.
    incidents: list[FleetIncident]
    has_retired: bool


class Choices(NamedTuple):
    """The values that a filter offers."""

    values: list[str]
    omitted: int


class Table(NamedTuple):
    columns: dict[str, Column]
    # The periods above the columns, each with the number of columns that it spans.
    spans: list[tuple[str, int]]
    choices: dict[str, Choices]
    query: Mapping[str, str]
    rows: list[WorkerView]
    matching: int
    page: int
    pages: int
    is_empty: bool

    @property
    def is_filtered(self) -> bool:
        """Whether the reader has chosen its rows. A model's page chooses the model itself."""
        fixed = FILTERS.keys() - self.choices.keys()
        return any(self.query.get(name) for name in SELECTORS if name not in fixed)


def labels_of(worker: WorkerView) -> list[str]:
    return [f"{key}={value}" for key, value in worker.digest.labels.items()]


def state_of(worker: WorkerView) -> str:
    return "retired" if worker.retired else worker.health.state


def _at(path: str) -> Callable[[WorkerView], Any]:
    return lambda worker: figures.lookup(worker, path)


def _of_figure(figure: figures.Figure, column: figures.Column) -> Column:
    def from_digest(worker: WorkerView) -> float | None:
        return None if worker.is_gone else worker.digest.columns.get(column.name)

    read = _at(column.in_view) if column.in_view else from_digest
    cell = {"%": "percent", "s": "duration"}.get(figure.unit, "number")
    found = Column(column.title, read, cell, column.period, figure.help)
    if figure.path == "recent.error_ratio":
        return found._replace(missed=_too_many_failures)
    if figure.path and figure.path.startswith("recent.latency."):
        return found._replace(missed=partial(_too_slow, figure.path.rpartition(".")[2]))
    return found


def _too_slow(name: str, worker: WorkerView) -> str | None:
    latency, limit = getattr(worker.recent, name), worker.digest.latency_limits.get(name)
    is_missed = latency and limit and latency.p95 > limit
    return f"This is above the worker's limit of {duration(limit)}." if is_missed else None


def _too_many_failures(worker: WorkerView) -> str | None:
    is_missed = (worker.recent.error_ratio or 0) > _TOLERATED_FAILURES
    return f"More than {percent(_TOLERATED_FAILURES)} of its requests fail." if is_missed else None


COLUMNS = {
    "id": Column("Worker", _at("id"), "id"),
    "health": Column("Health", state_of, "health"),
    "gpu": Column("GPU", _at("gpus"), None),
    "engine": Column("Engine", _at("engine"), "engine"),
    "model": Column("Model", _at("digest.model"), "model"),
    "recent_seconds": Column("Window", _at("recent.seconds"), None),
    **{row.column.name: _of_figure(row, row.column) for row in figures.FIGURES if row.column},
    "sustained": Column(
        "Sustains",
        _at("calibration.rate"),
        "sustained",
        "Calibrated",
        "Tokens, images or embeddings per second",
    ),
    "share_of_twins": Column(
        "Of twins",
        _at("standing.share_of_twins"),
        "share",
        "Calibrated",
        "By calibration, or else by live traffic",
    ),
    "usd_per_million_tokens": Column(
        "$/M", _at("usd_per_million_tokens"), "dollars", "Estimated", "Per million tokens"
    ),
    "p95": Column("E2E p95", _at("digest.p95"), "duration", "All time", "Calibration included"),
    "errors": Column("Errors", _at("digest.errors"), "number", "All time", "Errors of all kinds"),
    "last_seen": Column("Seen", _at("last_seen"), "age", help="Age of the last report"),
}
# For each filter, the values that a worker has. It matches any one of them.
FILTERS: dict[str, Callable[[WorkerView], Iterable[str | None]]] = {
    "health": lambda worker: ("retired",) if worker.retired else _states(worker),
    "model": lambda worker: (worker.digest.model,),
    "engine": lambda worker: (worker.digest.backend,),
    "gpu": lambda worker: (worker.digest.gpu,),
    "label": labels_of,
}
# The parameters of an address that choose the rows, and all that change the table.
SELECTORS = (*FILTERS, "q", "cause", "twins")
PARAMETERS = (*SELECTORS, "sort", "page")
_MAX_CHOICES = 200
_CSV_COLUMNS = (*COLUMNS, "labels", "reason", "recent_is_estimated", "findings", "states")


def _states(worker: WorkerView) -> set[str]:
    """Return the states that a worker is listed under. One that has a problem is not ok."""
    problems = {trouble.state for trouble in worker.troubles.values()}
    is_masked = problems and worker.health.state == HealthState.OK
    return problems if is_masked else {worker.health.state, *problems}


def build(selection: Selection) -> Table:
    query, matching = selection.query, select(selection)
    asked, pages = query.get("page", ""), max(1, math.ceil(len(matching) / _ROWS_PER_PAGE))
    page = min(max(1, int(asked[:9])), pages) if asked.isdecimal() else 1
    rows = matching[(page - 1) * _ROWS_PER_PAGE : page * _ROWS_PER_PAGE]
    recent = period_of(worker.recent.seconds for worker in rows)
    columns = {
        name: column._replace(period=recent) if column.period == "Recent" else column
        for name, column in COLUMNS.items()
        if column.cell
    }
    periods = itertools.groupby(column.period for column in columns.values())
    spans = [(period, len(list(same))) for period, same in periods]
    choices = _choices(selection)
    is_empty = not (selection.workers or selection.has_retired or query.get("health"))
    return Table(columns, spans, choices, query, rows, len(matching), page, pages, is_empty)


def _choices(selection: Selection) -> dict[str, Choices]:
    def of(name: str) -> Choices:
        found = {value for worker in selection.workers for value in FILTERS[name](worker) if value}
        shown = {*heapq.nsmallest(_MAX_CHOICES, found), selection.query.get(name, "")}
        if name == "health" and selection.has_retired:
            shown.add("retired")
        return Choices(sorted(shown - {""}, key=natural_key), len(found - shown))

    return {name: of(name) for name in FILTERS}


def select(selection: Selection) -> list[WorkerView]:
    """The workers that pass the query's filters, in its order. Unknown values come last."""
    workers, query = _filtered(selection), selection.query
    order = query.get("sort", "health")
    name, descending = order.removeprefix("-"), order.startswith("-")
    if name == "health" or name not in COLUMNS:
        return by_urgency(workers)[:: -1 if descending else 1]
    value = COLUMNS[name].value

    def key(worker: WorkerView) -> Any:
        return natural_key(found) if isinstance(found := value(worker), str) else found

    workers = sorted(workers, key=lambda worker: natural_key(worker.id))
    known = [worker for worker in workers if value(worker) is not None]
    unknown = [worker for worker in workers if value(worker) is None]
    return sorted(known, key=key, reverse=descending) + unknown


def _filtered(selection: Selection) -> list[WorkerView]:
    workers, query, past = selection.workers, selection.query, defaultdict(list)
    for incident in selection.incidents:
        for name in incident.workers:
            past[name].append((incident.cause, incident.reason))

    def troubles(worker: WorkerView) -> list[tuple[str, str]]:
        """Return the cause and the reason of each of its problems, both present and past."""
        present = [(trouble.id, trouble.text) for trouble in worker.troubles.values()]
        return [*present, *past.get(worker.id, ())]

    for name, values in FILTERS.items():
        if wanted := query.get(name):
            workers = [worker for worker in workers if wanted in values(worker)]
    if family := query.get("twins"):
        workers = [each for each in workers if each.belongs_to(family)]
    if cause := query.get("cause"):
        workers = [worker for worker in workers if cause in dict(troubles(worker))]
    if words := query.get("q", "").lower().split():
        workers = [
            each for each in workers if all(map(_text_of(each, troubles(each)).__contains__, words))
        ]
    return workers


def as_csv(workers: list[WorkerView]) -> str:
    return csv_of(_CSV_COLUMNS, map(_csv_row, workers))


def _csv_row(worker: WorkerView) -> dict[str, object]:
    verdict, latencies = worker.verdict, (worker.recent.ttft, worker.recent.e2e)
    return {name: column.value(worker) for name, column in COLUMNS.items()} | {
        "health": verdict.state,
        "last_seen": rfc3339(worker.last_seen),
        "labels": " ".join(labels_of(worker)),
        "reason": verdict.reason,
        "recent_is_estimated": any(each.estimated for each in latencies if each) or None,
        "findings": " ".join(each.id for each in worker.findings),
        "states": " ".join(sorted(_states(worker))),
    }


def _text_of(worker: WorkerView, troubles: list[tuple[str, str]]) -> str:
    parts = (
        worker.id,
        *_states(worker),
        worker.health.reason,
        worker.gpus,
        worker.engine,
        worker.digest.model,
        worker.digest.host,
        *labels_of(worker),
        *(f"{cause} {reason}" for cause, reason in troubles),
        *(f"finding {each.id} {each.text}" for each in worker.findings),
    )
    return " ".join(filter(None, parts)).lower()
