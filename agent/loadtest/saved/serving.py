"""The results of `vllm bench serve` and of SGLang's bench_serving, which share most fields."""

import re
from collections.abc import Iterator

import msgspec

from agent.engines.command_line import performance_flags
from agent.engines.fields import Json, count_in, list_in, text_in
from agent.loadtest.generator.results import Level
from agent.loadtest.saved.figures import (
    Count,
    known,
    measured,
    mix_of,
    name_of,
    timing_of,
    written_time_of,
)
from agent.loadtest.saved.result import SavedResult, SavedRun, Timing
from agent.schema.calibration import Setup

VLLM = "vllm bench serve"
SGLANG = "SGLang's bench_serving"
_MILLISECOND = 1e-3
_STATISTICS = ("mean", "std", "median", "p95", "p99")
# ============ Serving Benchmark Result ============
_SUMMARY_TITLE = re.compile(r"=+ *Serving Benchmark Result *=+")
# Benchmark duration (s):                  2.63
_SUMMARY_LINE = re.compile(r"^[ \t]*(\w[^:\n]{0,60}):[ \t]+(\d+(?:\.\d+)?)[ \t]*$", re.MULTILINE)
# Median E2E Latency (ms)
_SUMMARY_LATENCY = re.compile(r"(mean|median|p95|p99) (ttft|tpot|itl|e2el|e2e latency) \(ms\)")
_SUMMARY_FIELDS = {
    "successful requests": "completed",
    "failed requests": "failed",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as SGLang 0.4 spells it
    "request rate configured (rps)": "request_rate",
    "traffic request rate": "request_rate",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "total generated tokens (retokenized)": "total_output_tokens_retokenized",
}


class _CacheReport(msgspec.Struct):
    total_cached_tokens: Count = 0


class _Run(msgspec.Struct, kw_only=True):
    duration: float
    completed: Count
    total_input_tokens: Count
    # An embedding test has none.
    total_output_tokens: Count = 0
    max_concurrency: Count | None = None
    # A text is "inf", or "trace" for a replay.
    request_rate: float | str | None = None
    failed: Count | None = None
    num_prompts: Count | None = None
    cache_report: _CacheReport | None = None


def is_result(document: Json) -> bool:
    return {"completed", "total_input_tokens"} <= document.keys()


def read(document: Json) -> SavedResult:
    # Values that were added with --metadata, and SGLang's `server_info`, may hold a key.
    server = document.get("server_info")
    is_sglang = "total_output_tokens_retokenized" in document or "server_info" in document
    model = (
        text_in(document, "model_id")
        or text_in(server, "served_model_name")
        or text_in(server, "model_path")
    )
    return SavedResult(
        tool=SGLANG if is_sglang else VLLM,
        model=name_of(model),
        written_time=written_time_of(text_in(document, "date")),
        setup=_setup(server) if isinstance(server, dict) else None,
        runs=[_run(document)],
    )


def printed_summaries(text: str) -> Iterator[Json]:
    """Yield each table that either tool printed, with the names that its JSON would have."""
    for rest in _SUMMARY_TITLE.split(text)[1:]:
        document: Json = {}
        for label, value in _SUMMARY_LINE.findall(rest.partition("=" * 20)[0].lower()):
            if latency := _SUMMARY_LATENCY.fullmatch(label):
                document[f"{latency[1]}_{latency[2].replace(' ', '_')}_ms"] = float(value)
            elif label in _SUMMARY_FIELDS:
                document[_SUMMARY_FIELDS[label]] = float(value)
        yield document


def _run(document: Json) -> SavedRun:
    run = msgspec.convert(document, _Run, strict=False)
    duration = measured(run.duration)
    cached = run.cache_report.total_cached_tokens if run.cache_report else 0
    totals = (run.total_input_tokens, run.total_output_tokens, cached)
    timings = {name: _timing(document, name) for name in ("ttft", "tpot", "itl")}
    timings["e2e"] = _timing(document, "e2el") or _timing(document, "e2e_latency")
    return SavedRun(
        level=_level(run),
        succeeded=run.completed,
        failed=_failed(run, list_in(document, "errors")),
        requests_per_second=duration and run.completed / duration,
        output_tokens_per_second=duration and measured(run.total_output_tokens / duration),
        mix=mix_of(*(total / run.completed for total in totals)) if run.completed else None,
        timings=known(timings),
    )


def _level(run: _Run) -> Level | None:
    concurrency = run.max_concurrency or None
    try:
        rate = measured(float(run.request_rate or "inf"))
    except ValueError:
        return None
    # Older versions of vLLM print neither the rate nor the concurrency.
    if concurrency is None and run.request_rate is None:
        return None
    return Level(concurrency=concurrency, rate=rate)


def _failed(run: _Run, errors: list[object]) -> int | None:
    """Only newer versions of vLLM count failures. `errors` has an entry for every request."""
    if run.failed is not None:
        return run.failed
    sent = run.num_prompts or len(errors)
    return max(0, sent - run.completed) if sent else None


def _timing(document: Json, name: str) -> Timing | None:
    keys = [f"{statistic}_{name}_ms" for statistic in _STATISTICS]
    figures = msgspec.convert(
        {key: document.get(key) for key in keys}, dict[str, float | None], strict=False
    )
    return timing_of(_MILLISECOND, *figures.values())


def _setup(server: Json) -> Setup:
    """Return the allow-listed settings of SGLang's /server_info."""
    command = [
        f"--{name}={value}"
        for name, value in server.items()
        if isinstance(value, str | int | float) and value is not False
    ]
    # Each data-parallel replica states its own limits.
    replicas = count_in(server, "dp_size") or 1
    state = next(iter(list_in(server, "internal_states")), None)
    slots = replicas * (count_in(state, "effective_max_running_requests_per_dp") or 0)
    limits = {
        "concurrency": slots or count_in(server, "max_running_requests"),
        "kv_tokens": replicas * (count_in(server, "max_total_num_tokens") or 0),
        "context_tokens": count_in(server, "context_length"),
        "prefill_tokens": count_in(server, "chunked_prefill_size"),
    }
    flags = performance_flags("sglang", command, {})
    return Setup(
        backend="sglang",
        engine_version=name_of(text_in(server, "version")),
        flags={name: str(value) for name, value in flags.items()},
        limits={name: limit for name, limit in limits.items() if limit},
    )
