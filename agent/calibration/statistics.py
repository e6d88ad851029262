"""Turns the replies of one level of load into its figures."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from agent.calibration.plan import Options
from agent.calibration.request import Reply
from agent.core.calibration import Run
from agent.core.histogram import Histogram, Latency

# Above this share of one core, the load generator's own delays are in the figures.
_CLIENT_BOUND = 0.9
_WITHIN_LIMITS = 0.95


def summarise(replies: Sequence[Reply], concurrency: int, cpu: float, options: Options) -> Run:
    good = [reply for reply in replies if reply.error is None]
    duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)

    def rate(counts: Sequence[int | None]) -> float | None:
        known = [count for count in counts if count is not None]
        return round(sum(known) / duration, 3) if len(known) == len(counts) else None

    gaps = (b - a for reply in good for a, b in itertools.pairwise(reply.outputs))
    return Run(
        concurrency=concurrency,
        succeeded=len(good),
        failed=len(replies) - len(good),
        errors=dict(Counter(reply.error for reply in replies if reply.error)),
        duration=round(duration, 4),
        requests_per_second=rate([len(good)]),
        prompt_tokens_per_second=rate([reply.prompt_tokens for reply in good]),
        output_tokens_per_second=rate([reply.output_tokens for reply in good]),
        goodput=rate([sum(not _missed(reply, options) for reply in good)]),
        client_bound=cpu > _CLIENT_BOUND * duration,
        ttft=_latency(reply.ttft for reply in good),
        tpot=_latency(reply.tpot for reply in good),
        itl=_latency(gaps),
        e2e=_latency(reply.ended - reply.sent for reply in good),
    )


def missed_limit(replies: Sequence[Reply], options: Options) -> str | None:
    """What keeps a level from being sustained: errors, ttft or tpot. None if it holds."""
    if any(reply.error for reply in replies):
        return "errors"
    misses = Counter(limit for reply in replies if (limit := _missed(reply, options)))
    holds = len(replies) - misses.total() >= _WITHIN_LIMITS * len(replies)
    return None if holds else misses.most_common(1)[0][0]


def _missed(reply: Reply, options: Options) -> str | None:
    limits = (("ttft", reply.ttft, options.slo_ttft), ("tpot", reply.tpot, options.slo_tpot))
    return next((name for name, value, limit in limits if value and limit and value > limit), None)


def _latency(values: Iterable[float | None]) -> Latency | None:
    histogram = Histogram()
    for value in values:
        if value is not None:
            histogram.observe(value)
    return histogram.summary()
