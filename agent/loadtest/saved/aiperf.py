"""The summary of an aiperf run, as JSON or CSV. GenAI-Perf's JSON has the same figures."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from agent.engines.fields import Json, list_in, text_in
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
from agent.loadtest.workloads.table import Header, cells_below, key_of, row_under
from agent.schema.calibration import Setup

TOOL = "aiperf"
# The CSV has a table of distributions, and a table of totals.
CSV_KEYS = ({"metric", "avg"}, {"metric", "value"})
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0}
# Time to First Token (ms)
_METRIC_TITLE = re.compile(r"([^(]*)(?:\((.*)\))?")


class _Metric(msgspec.Struct, frozen=True):
    unit: str | None = None
    avg: float | None = None
    std: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None

    def timing(self) -> Timing | None:
        if (unit := _SECONDS.get((self.unit or "ms").lower())) is None:
            raise msgspec.ValidationError("A latency is in an unknown unit")
        return timing_of(unit, self.avg, self.std, self.p50, self.p95, self.p99)


class _Summary(msgspec.Struct):
    """Each name is also the title of a row in the CSV."""

    # The successful requests.
    request_count: _Metric = _Metric()
    error_request_count: _Metric = _Metric()
    request_throughput: _Metric = _Metric()
    output_token_throughput: _Metric = _Metric()
    input_sequence_length: _Metric = _Metric()
    output_sequence_length: _Metric = _Metric()
    usage_prompt_cache_read_tokens: _Metric = _Metric()
    request_latency: _Metric = _Metric()
    time_to_first_token: _Metric = _Metric()
    # These are our `tpot` and our `itl`.
    inter_token_latency: _Metric = _Metric()
    inter_chunk_latency: _Metric = _Metric()


class _Error(msgspec.Struct):
    count: Count = 0


class _Load(msgspec.Struct, frozen=True):
    kind: str | None = None
    name: str | None = None
    concurrency: Count | None = None
    rate: float | None = None
    request_rate: float | None = None


class _Config(msgspec.Struct):
    phases: list[_Load] = []
    # Older versions have this instead.
    loadgen: _Load = _Load()


_BY_TITLE = {key_of(name): name for name in _Summary.__struct_fields__}


def is_result(document: Json) -> bool:
    counts = ("request_count", "error_request_count")
    has_count = any(isinstance(document.get(name), dict) for name in counts)
    return has_count or bool(list_in(document, "error_summary"))


def read(document: Json) -> SavedResult:
    config = document.get("input_config")
    names = list_in(config, "endpoint", "model_names") or list_in(config, "model_names")
    names = names or [text_in(item, "name") for item in list_in(config, "models", "items")]
    urls = list_in(config, "endpoint", "urls") or [text_in(config, "endpoint", "url")]
    host = host_of(_first_text(urls))
    return SavedResult(
        tool=TOOL,
        model=name_of(_first_text(names)),
        written_time=written_time_of(text_in(document, "start_time")),
        setup=Setup(host=host) if host else None,
        runs=[_run(document)],
        interrupted=document.get("was_cancelled") is True,
    )


def from_csv(path: Path, lines: Iterator[str], header: Header) -> Json:
    """Return the CSV's figures, with the names that the JSON has."""
    document: Json = {}
    figures: dict[tuple[str, str], cells.Cell] = {}
    for where, texts in cells_below(path, lines, header):
        keys = [key_of(text) for text in texts]
        if any(wanted <= set(keys) for wanted in CSV_KEYS):
            header = header._replace(keys=keys)
            continue
        title = dict(zip(header.keys, texts, strict=False)).get("metric", "")
        parts = _METRIC_TITLE.fullmatch(title)
        if not (parts and (name := _BY_TITLE.get(key_of(parts[1])))):
            continue
        if name in document:
            raise UsageError(f"{where}: {title} is given twice. Give each run in its own file.")
        document[name] = {"unit": parts[2]}
        row = row_under(header, where, texts)
        for column in ("value", "avg", "std", "p50", "p95", "p99"):
            if (cell := row.cell(column, title)).text not in ("", "N/A"):
                figures[name, "avg" if column == "value" else column] = cell
    if not is_result(document):
        raise UsageError(f"{path} has no row for Request Count. It may have been cut off.")
    values = cells.numbers(list(figures.values()), header.separator)
    for (name, statistic), value in zip(figures, values, strict=True):
        document[name][statistic] = value
    return document


def _run(document: Json) -> SavedRun:
    present = {name: value for name, value in document.items() if value is not None}
    summary = msgspec.convert(present, _Summary, strict=False)
    errors = msgspec.convert(list_in(document, "error_summary"), list[_Error], strict=False)
    failed = measured(summary.error_request_count.avg) or sum(error.count for error in errors)
    timings = {
        "ttft": summary.time_to_first_token.timing(),
        "tpot": summary.inter_token_latency.timing(),
        "itl": summary.inter_chunk_latency.timing(),
        "e2e": summary.request_latency.timing(),
    }
    return SavedRun(
        level=_level(msgspec.convert(present.get("input_config", {}), _Config, strict=False)),
        succeeded=round(measured(summary.request_count.avg) or 0),
        failed=round(failed),
        requests_per_second=measured(summary.request_throughput.avg),
        output_tokens_per_second=measured(summary.output_token_throughput.avg),
        mix=mix_of(
            summary.input_sequence_length.avg,
            summary.output_sequence_length.avg,
            summary.usage_prompt_cache_read_tokens.avg,
        ),
        timings=known(timings),
    )


def _level(config: _Config) -> Level | None:
    phases = [phase for phase in config.phases if "warmup" not in (phase.kind, phase.name)]
    load = phases[0] if len(phases) == 1 else config.loadgen
    rate = measured(load.rate or load.request_rate)
    if not (load.concurrency or rate):
        return None
    return Level(concurrency=load.concurrency or None, rate=rate)


def _first_text(values: list[object]) -> str | None:
    return next((value for value in values if isinstance(value, str)), None)
