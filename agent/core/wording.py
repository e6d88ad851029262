"""Figures as people read them, for the terminal and the dashboard."""

UNKNOWN = "\N{EN DASH}"

LATENCY_TITLES = {
    "e2e": "End to end",
    "queue": "In queue",
    "ttft": "First token",
    "tpot": "Per output token",
    "time_per_token": "Per token, with prefill",
}
CAPACITY_TITLES = {
    "kv_tokens": "tokens of KV cache",
    "context_tokens": "tokens a request",
    "prefill_tokens": "tokens a prefill batch",
    "concurrency": "requests at once",
}
LIMIT_TITLES = {
    "throughput": "more load gave no more throughput",
    "ttft": "more load missed the first-token limit",
    "tpot": "more load missed the per-token limit",
    "errors": "requests failed under more load",
    "budget": "the time budget ran out",
    "max_concurrency": "--max-concurrency was reached",
    "engine_concurrency": "the engine admits no more requests",
    "kv_tokens": "the KV cache holds no more requests",
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    for unit, size_in_seconds in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size_in_seconds * 0.9995:
            return f"{seconds / size_in_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs" if seconds else "0 s"


def waiting_on(ranks: list[int]) -> str:
    return f"waiting on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
