"""vLLM's API."""

from msgspec.structs import replace

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Routes, Tokenize
from agent.engines.fields import Json, text_in
from agent.engines.generation import Ask
from agent.engines.prometheus import Metrics
from agent.schema.scrape import Scrape

_KV_USAGE = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
_HTTP = "http_request_duration_seconds"
_GENERATION = "handler=/v1/completions|/v1/chat/completions|/v1/responses|/v1/messages"
METRICS = Metrics(
    "vllm",
    running=("num_requests_running",),
    waiting=("num_requests_waiting",),
    kv_usage=_KV_USAGE,
    tokens={
        "prompt_tokens": ("prompt_tokens_total",),
        "output_tokens": ("generation_tokens_total",),
    },
    histograms={
        "e2e": ("e2e_request_latency_seconds",),
        "queue": ("request_queue_time_seconds",),
        "ttft": ("time_to_first_token_seconds",),
        # The first has a value for each request; the older two have one for each token.
        "tpot": (
            "request_time_per_output_token_seconds",
            "inter_token_latency_seconds",
            "time_per_output_token_seconds",
        ),
    },
    progress=("generation_tokens_total", "prompt_tokens_total"),
    cache_used=_KV_USAGE,
    counters={
        "finished": ("request_success_total finished_reason=stop|length|repetition",),
        "failed": ("request_success_total finished_reason=error",),
        "preemptions": ("num_preemptions_total",),
        "cached_tokens": (
            "prompt_tokens_cached_total",
            "prefix_cache_hits_total",
            "gpu_prefix_cache_hits_total",
        ),
        "prompts": ("request_prompt_tokens_count",),
        "prompt_lengths": ("request_prompt_tokens_sum",),
        "replies": ("request_generation_tokens_count",),
        "reply_lengths": ("request_generation_tokens_sum",),
        "one_token_replies": ("request_generation_tokens_bucket le=1.0|1",),
        "timed_replies": ("request_time_per_output_token_seconds_count",),
        "prefills": ("request_prefill_time_seconds_count",),
        "prefill_seconds": ("request_prefill_time_seconds_sum",),
        "http_requests": (f"{_HTTP}_count {_GENERATION}",),
        "http_seconds": (f"{_HTTP}_sum {_GENERATION}",),
    },
    # These wait for a grammar, an adapter or a KV transfer, not for room.
    not_queued=("num_requests_waiting_by_reason reason=deferred",),
    awake=("engine_sleep_state sleep_state=awake",),
    unprefixed=(_HTTP,),
)


def _describe(engine: Routes) -> Description | None:
    found = openai.describe(engine, "vllm", owners=("vllm", "vllm-frontend-rs"))
    return found and replace(found, version=text_in(engine.json("/version"), "version"))


def _scrape(engine: Routes) -> Scrape | None:
    scrape = METRICS.scrape(engine)
    if scrape is None:
        return None
    # A reply of one token has no time per token, and is recorded with a time of 0.
    for totals in (scrape, *scrape.parts.values()):
        zeros = round(totals.counters.pop("one_token_replies", 0))
        if totals.counters.pop("timed_replies", 0) and (tpot := totals.histograms.get("tpot")):
            tpot.counts[0] = max(0, tpot.counts[0] - zeros)
    return scrape


def _quirks(ask: Ask) -> Json:
    # Usage in each chunk tells how many tokens the first one held.
    options = {"include_usage": True, "continuous_usage_stats": True}
    return {"stream_options": options} if ask.sampling.stream else {}


DIALECT = Dialect(
    _describe,
    openai.routes(_quirks),
    _scrape,
    tokenize=Tokenize("/tokenize", "prompt"),
    profiler=("/start_profile", "/stop_profile"),
)
