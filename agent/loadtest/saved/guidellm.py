"""The results of guidellm: its JSON since version 0.2, and its CSV since 0.4."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import orjson

from agent.engines.fields import Json, text_in
from agent.errors import UsageError
from agent.loadtest.generator.results import Level
from agent.loadtest.saved.figures import (
    Count,
    host_of,
    known,
    measured,
    mix_of,
    name_of,
    timing_of,
    written_time_of,
)
from agent.loadtest.saved.result import SavedResult, SavedRun, Timing
from agent.loadtest.workloads import cells
from agent.loadtest.workloads.table import Header, Row, cells_below, key_of, row_under
from agent.schema.calibration import Setup

TOOL = "guidellm"
# The first of the CSV's three header rows has these.
CSV_KEYS = {"runinfo", "requestcounts"}
# concurrent@16, constant@2.50 or synchronous
_STRATEGY = re.compile(r"([a-z]+)(?:@(\d{1,9}(?:\.\d+)?))?")
# The first two header rows of each metric in the CSV, without the requests' status.
_CSV_METRICS = {
    "requests_per_second": ("Server Throughput", "Requests/Sec"),
    "request_latency": ("Request Latency", "Sec"),
    "prompt_token_count": ("Token Metrics", "Input Tokens"),
    "output_token_count": ("Token Metrics", "Output Tokens"),
    "time_to_first_token_ms": ("Time to First Token", "ms"),
    "inter_token_latency_ms": ("Inter Token Latency", "ms"),
    "output_tokens_per_second": ("Token Throughput", "Output Tokens/Sec"),
}
# A cell of percentiles ends with these, and then with the maximum.
_LAST_PERCENTILES = ("p95", "p99")


class _Percentiles(msgspec.Struct, frozen=True):
    p95: float | None = None
    p99: float | None = None


class _Summary(msgspec.Struct, frozen=True):
    mean: float | None = None
    median: float | None = None
    std_dev: float | None = None
    percentiles: _Percentiles = _Percentiles()


class _Metric(msgspec.Struct, frozen=True):
    successful: _Summary = _Summary()
    incomplete: _Summary = _Summary()

    def timing(self, unit: float) -> Timing | None:
        summary = self.successful
        ranks = (summary.median, summary.percentiles.p95, summary.percentiles.p99)
        return timing_of(unit, summary.mean, summary.std_dev, *ranks)


class _Totals(msgspec.Struct):
    successful: Count
    errored: Count = 0
    # Still open when the time ran out, which is no failure.
    incomplete: Count = 0


class _Metrics(msgspec.Struct):
    requests_per_second: _Metric
    request_totals: _Totals | None = None
    request_latency: _Metric = _Metric()
    prompt_token_count: _Metric = _Metric()
    output_token_count: _Metric = _Metric()
    output_tokens_per_second: _Metric = _Metric()
    time_to_first_token_ms: _Metric = _Metric()
    # This is our `tpot`. guidellm's own time per output token includes the first token.
    inter_token_latency_ms: _Metric = _Metric()


class _Strategy(msgspec.Struct, frozen=True):
    type_: str = ""
    streams: Count | None = None
    max_concurrency: Count | None = None
    rate: float | None = None


class _Config(msgspec.Struct, frozen=True):
    strategy: _Strategy = _Strategy()


class _Benchmark(msgspec.Struct):
    metrics: _Metrics
    config: _Config | None = None
    start_time: float | None = None
    # Before version 0.4, these stood here.
    args: _Config = _Config()
    request_totals: _Totals | None = None


def is_result(document: Json) -> bool:
    return isinstance(document.get("benchmarks"), list)


def read(document: Json) -> Iterator[SavedResult]:
    for listed in document["benchmarks"]:
        benchmark = msgspec.convert(listed, _Benchmark, strict=False)
        model = text_in(listed, "config", "backend", "model")
        target = text_in(listed, "config", "backend", "target")
        yield SavedResult(
            tool=TOOL,
            model=name_of(model or text_in(listed, "worker", "backend_model")),
            time=measured(benchmark.start_time),
            written_time=written_time_of(text_in(listed, "written_time")),
            setup=Setup(host=host_of(target or text_in(listed, "worker", "backend_target"))),
            runs=[_run(benchmark)],
        )


def from_csv(path: Path, lines: Iterator[str], header: Header) -> Json:
    """Return the CSV's figures, with the names that the JSON has."""
    rows = cells_below(path, lines, header)
    titles = [header.keys, *(titles for _, titles in itertools.islice(rows, 2))]
    columns = itertools.zip_longest(*titles, fillvalue="")
    header = header._replace(keys=[key_of("".join(column)) for column in columns])
    return {"benchmarks": [_benchmark_in(row_under(header, *row), header) for row in rows]}


def _run(benchmark: _Benchmark) -> SavedRun:
    metrics = benchmark.metrics
    totals = metrics.request_totals or benchmark.request_totals
    if totals is None:
        raise msgspec.ValidationError("Object missing required field `request_totals`")
    replies = metrics.output_token_count
    mix = mix_of(metrics.prompt_token_count.successful.mean, replies.successful.mean)
    unfinished_tokens = totals.incomplete * (measured(replies.incomplete.mean) or 0)
    timings = {
        "ttft": metrics.time_to_first_token_ms.timing(1e-3),
        "tpot": metrics.inter_token_latency_ms.timing(1e-3),
        "e2e": metrics.request_latency.timing(1.0),
    }
    return SavedRun(
        level=_level((benchmark.config or benchmark.args).strategy),
        succeeded=totals.successful,
        failed=totals.errored,
        requests_per_second=measured(metrics.requests_per_second.successful.mean),
        output_tokens_per_second=measured(metrics.output_tokens_per_second.successful.mean),
        mix=mix,
        timings=known(timings),
        unfinished=unfinished_tokens / mix.output_tokens if mix else 0.0,
    )


def _level(strategy: _Strategy) -> Level | None:
    if strategy.type_ == "synchronous":
        return Level(concurrency=1)
    if strategy.type_ == "throughput":
        return Level(concurrency=strategy.max_concurrency or None)
    if strategy.streams:
        return Level(concurrency=strategy.streams)
    return Level(rate=strategy.rate) if measured(strategy.rate) else None


def _benchmark_in(row: Row, header: Header) -> Json:
    wanted = {
        (metric, status, name): row.cell(key_of(f"{group}{status}{unit}{name}"), group)
        for metric, (group, unit) in _CSV_METRICS.items()
        for status in _Metric.__struct_fields__
        for name in ("mean", "median", "std_dev")
    }
    for status in _Totals.__struct_fields__:
        wanted["request_totals", "", status] = row.cell(f"requestcounts{status}", "A count")
    present = {place: cell for place, cell in wanted.items() if cell.text}
    figures = cells.numbers(list(present.values()), header.separator)
    metrics: Json = {metric: {"successful": {}, "incomplete": {}} for metric in _CSV_METRICS}
    totals = metrics["request_totals"] = {}
    for (metric, status, name), figure in zip(present, figures, strict=True):
        (metrics[metric][status] if status else totals)[name] = figure
    for metric, (group, unit) in _CSV_METRICS.items():
        listed = _json_in(row.cell(key_of(f"{group}successful{unit}percentiles"), group))
        if isinstance(listed, list):
            percentiles = dict(zip(_LAST_PERCENTILES, listed[-3:], strict=False))
            metrics[metric]["successful"]["percentiles"] = percentiles
    backend = _json_in(row.cell("runinfobackend", "The backend"))
    strategy = _strategy_named(row.cell("benchmarkstrategy", "The strategy").text)
    return {
        "metrics": metrics,
        "config": {"strategy": strategy, "backend": backend},
        "written_time": row.cells.get("timingsstarttime"),
    }


def _json_in(cell: cells.Cell) -> object:
    try:
        return orjson.loads(cell.text or "null")
    except orjson.JSONDecodeError as error:
        # The cell is not quoted, since the backend's may hold a key.
        raise UsageError(f"{cell.where}: {cell.title} has a cell that is not JSON.") from error


def _strategy_named(name: str) -> Json:
    named = _STRATEGY.match(name)
    if named is None:
        return {}
    field = {"concurrent": "streams", "throughput": "max_concurrency"}.get(named[1], "rate")
    return {"type_": named[1], field: named[2]}
