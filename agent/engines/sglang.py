"""SGLang's API. Its /metrics needs --enable-metrics."""

from msgspec.structs import replace

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Routes, Tokenize
from agent.engines.fields import text_in
from agent.engines.prometheus import Metrics
from agent.schema.scrape import Scrape

METRICS = Metrics(
    "sglang",
    running=("num_running_reqs",),
    waiting=("num_queue_reqs",),
    kv_usage=("token_usage",),
    tokens={
        "prompt_tokens": ("prompt_tokens_total",),
        "output_tokens": ("generation_tokens_total",),
    },
    histograms={
        "e2e": ("e2e_request_latency_seconds",),
        "queue": ("queue_time_seconds",),
        "ttft": ("time_to_first_token_seconds",),
        "tpot": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    },
    counters={
        **dict.fromkeys(("ended", "prompts", "replies"), ("num_requests_total",)),
        "prompt_lengths": ("prompt_tokens_total",),
        "reply_lengths": ("generation_tokens_total",),
        "failed_transfers": ("num_transfer_failed_reqs_total",),
        "failed_bootstraps": ("num_bootstrap_failed_reqs_total",),
        "cached_tokens": ("cached_tokens_total",),
        "preemptions": ("num_retracted_requests_total", "num_retractions_sum"),
    },
    # Those of a prefill-only node, and of a decode-only one.
    other_queues=(
        "num_prefill_prealloc_queue_reqs",
        "num_prefill_bootstrap_queue_reqs",
        "num_decode_prealloc_queue_reqs",
        "num_decode_transfer_queue_reqs",
    ),
    cache_used=("num_used_tokens",),
    # The token totals move only when a request ends.
    progress=(
        "generation_tokens_total",
        "prompt_tokens_total",
        "realtime_tokens_total",
        "inter_token_latency_seconds_count",
    ),
)


def _describe(engine: Routes) -> Description | None:
    found = openai.describe(engine, "sglang", owners=("sglang",))
    if found is None:
        return None
    # This reply also has the API key in clear, so only these fields are taken.
    info = engine.json("/server_info") or engine.json("/get_server_info")  # its name before 0.5
    role = text_in(info, "disaggregation_mode")
    if role not in ("prefill", "decode"):
        role = "embedding" if isinstance(info, dict) and info.get("is_embedding") is True else None
    return replace(found, version=text_in(info, "version"), role=role)


def _scrape(engine: Routes) -> Scrape | None:
    scrape = METRICS.scrape(engine)
    if scrape is None:
        return None
    for totals in (scrape, *scrape.parts.values()):
        counters = totals.counters
        if failed := counters.pop("failed_transfers", 0) + counters.pop("failed_bootstraps", 0):
            counters["failed"] = failed
    return replace(scrape, queue_has_probes=True)


# From 0.5 /health generates a token when the engine is idle, and waits up to 20 s for it.
DIALECT = Dialect(
    _describe,
    openai.routes(),
    _scrape,
    health_timeout=25,
    least_health_interval=5,
    worker_titles=("sglang::scheduler", "sglang::detokenizer"),
    tokenize=Tokenize("/tokenize", "prompt"),
    profiler=("/start_profile", "/stop_profile"),
    profiler_key_flag="--admin-api-key",
    # They are set every 40 decoding steps.
    gauge_lag=5.0,
)
