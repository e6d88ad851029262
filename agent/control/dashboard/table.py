"""The table of workers: its columns, filters and order, on the page and as CSV."""

import csv
import io
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from agent.control.fleet.groups import Case
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import WorkerView, by_urgency, natural_key
from agent.render.units import period_of, rfc3339
from agent.schema import figures
from agent.schema.histogram import Latency

_ROWS_PER_PAGE = 100
_TEXT_STYLES = {"id": "name", "health": "states", "engine": "name wide", "model": "name wide"}


class Column(NamedTuple):
    title: str
    read: Callable[[WorkerView], Any]
    # The macro in cells.html that shows the value. Without one, only the CSV has the column.
    cell: str | None
    # What a figure covers. It is the heading above the column's own.
    period: str = ""
    help: str = ""

    def value(self, worker: WorkerView) -> Any:
        """Return what is sorted by and saved. Of a latency, that is its p95."""
        found = self.read(worker)
        return found.p95 if isinstance(found, Latency) else found

    @property
    def style(self) -> str:
        return _TEXT_STYLES.get(self.cell or "", "n")

    @property
    def label(self) -> str:
        """On a phone a row is a card, and each figure stands under its own label."""
        return ", ".join(filter(None, (self.title, self.period.lower())))


class Selection(NamedTuple):
    workers: list[WorkerView]
    query: Mapping[str, str]
    # The last day's, which a search also looks in.
    incidents: list[Case]
    has_retired: bool


class Table(NamedTuple):
    columns: dict[str, Column]
    # The periods above the columns, each with the number of columns that it spans.
    spans: list[tuple[str, int]]
    choices: dict[str, list[str]]
    query: Mapping[str, str]
    rows: list[WorkerView]
    matching: int
    page: int
    pages: int
    is_empty: bool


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
    return Column(column.title, read, cell, column.period, figure.help)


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
_MAX_CHOICES = 200
_CSV_COLUMNS = (*COLUMNS, "labels", "reason", "recent_is_estimated", "findings")


def _states(worker: WorkerView) -> set[str]:
    return {worker.health.state, *(trouble.state for trouble in worker.troubles.values())}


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


def _choices(selection: Selection) -> dict[str, list[str]]:
    def of(name: str) -> list[str]:
        found = {value for worker in selection.workers for value in FILTERS[name](worker) if value}
        shown = {*sorted(found)[:_MAX_CHOICES], selection.query.get(name, "")}
        if name == "health" and selection.has_retired:
            shown.add("retired")
        return sorted(shown - {""}, key=natural_key)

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
    for case in selection.incidents:
        past[case.subject.worker].append(case.trouble)

    def troubles(worker: WorkerView) -> list[Trouble]:
        return [*worker.troubles.values(), *past.get(worker.id, ())]

    for name, values in FILTERS.items():
        if wanted := query.get(name):
            workers = [worker for worker in workers if wanted in values(worker)]
    if family := query.get("twins"):
        workers = [each for each in workers if each.belongs_to(family)]
    if cause := query.get("cause"):
        workers = [
            worker for worker in workers if any(each.id == cause for each in troubles(worker))
        ]
    if words := query.get("q", "").lower().split():
        workers = [
            each for each in workers if all(map(_text_of(each, troubles(each)).__contains__, words))
        ]
    return workers


def as_csv(workers: list[WorkerView]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS)
    writer.writeheader()
    for worker in workers:
        row = {name: column.value(worker) for name, column in COLUMNS.items()}
        verdict, latencies = worker.verdict, (worker.recent.ttft, worker.recent.e2e)
        row |= {
            "health": verdict.state,
            "last_seen": rfc3339(worker.last_seen),
            "labels": " ".join(labels_of(worker)),
            "reason": verdict.reason,
            "recent_is_estimated": any(each.estimated for each in latencies if each) or None,
            "findings": " ".join(each.id for each in worker.findings),
        }
        writer.writerow({name: _inert(cell) for name, cell in row.items()})
    return text.getvalue()


def _text_of(worker: WorkerView, troubles: list[Trouble]) -> str:
    parts = (
        worker.id,
        *_states(worker),
        worker.health.reason,
        worker.gpus,
        worker.engine,
        worker.digest.model,
        worker.digest.host,
        *labels_of(worker),
        *(f"{each.id} {each.text}" for each in troubles),
        *(f"finding {each.id} {each.text}" for each in worker.findings),
    )
    return " ".join(filter(None, parts)).lower()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    is_formula = isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@")
    return f"'{cell}" if is_formula else cell
