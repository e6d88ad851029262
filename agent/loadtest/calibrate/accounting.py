"""What the engine did during one phase of load, as far as the times of its chunks show."""

import bisect
import collections
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from agent.loadtest.generator.reply import Reply
from agent.schema.capacity import (
    Mix,
    Terms,
    added,
    decode_steps,
    decode_terms,
    expert_terms,
    overhead_terms,
    prefill_steps,
    prefill_terms,
)

_MIN_GAPS = 4
# A reply's last token may be read after its successor's first.
_OVERLAP = 1.25


class Account(NamedTuple):
    terms: Terms
    seconds: float
    # The most requests that were seen to decode together for a good part of the phase.
    batch: int


def account_for(replies: Sequence[Reply], batch_tokens: int | None) -> Account | None:
    """The phase's steps and work. None if the replies did not come token by token."""
    streams = [reply for reply in replies if len(reply.outputs) > 1]
    if 2 * len(streams) < len(replies) or not all(reply.prompt_tokens for reply in replies):
        return None
    firsts = sorted(reply.outputs[0] for reply in streams)
    lasts = sorted(reply.outputs[-1] for reply in streams)
    steps = _steps_by_batch(streams, firsts, lasts)
    # While nothing decodes, the engine computes a prompt in steps that no chunk shows.
    pauses = 1 + sum(first > last for first, last in zip(firsts[1:], lasts, strict=False))
    unseen_steps = pauses * max(1.0, prefill_steps(_mix_of(replies), batch_tokens))
    mixes = [_mix_of([reply]) for reply in replies]
    terms = added(
        overhead_terms(sum(steps.values()) + unseen_steps, delay=pauses),
        *(expert_terms(count, batch) for batch, count in steps.items()),
        *map(prefill_terms, mixes),
        *(decode_terms(mix, decode_steps(mix)) for mix in mixes),
    )
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    return Account(terms, seconds, _usual_batch(steps))


def _steps_by_batch(
    streams: Sequence[Reply], firsts: list[float], lasts: list[float]
) -> dict[int, float]:
    """The number of steps that had each size of batch."""
    gaps = (gap for reply in streams for gap in itertools.pairwise(reply.outputs))
    middles = sorted((before + after) / 2 for before, after in gaps)
    tokens_per_gap = decode_steps(_mix_of(streams)) * len(streams) / len(middles)
    steps: dict[int, float] = collections.defaultdict(float)
    counted = 0
    # The batch changes only at a first or a last token.
    for change in sorted({*firsts, *lasts}):
        batch = max(1, bisect.bisect_left(firsts, change) - bisect.bisect_left(lasts, change))
        until = bisect.bisect(middles, change)
        # One step gives a token to every request that is decoding.
        steps[batch] += (until - counted) * tokens_per_gap / batch
        counted = until
    return steps


def _usual_batch(steps: dict[int, float]) -> int:
    """The size of batch within which three quarters of the tokens came."""
    sizes = sorted(steps)
    tokens = list(itertools.accumulate(size * steps[size] for size in sizes))
    return sizes[bisect.bisect(tokens, 0.75 * tokens[-1])] if tokens[-1] else 1


def full_step(burst: Sequence[Reply]) -> Account | None:
    """One step while a burst's first batch was decoding and no prompt was being computed."""
    if not all(reply.outputs for reply in burst):
        return None
    end = min(reply.outputs[-1] for reply in burst)
    batch = [reply for reply in burst if reply.outputs[0] <= end]
    # Unless the batch is whole or full, the engine may be computing the next prompt.
    if len(batch) < len(burst) and not slots_shown_by(burst):
        return None
    last = max(batch, key=lambda reply: reply.outputs[0])
    times = [each for each in last.outputs if each <= end]
    if len(times) <= _MIN_GAPS or times[-1] == times[0]:
        return None
    # A chunk may hold several tokens.
    tokens = (len(times) - 1) * (last.output_tokens or 1) / len(last.outputs)
    terms = added(overhead_terms(1, delay=0), decode_terms(_mix_of(batch), 1, len(batch)))
    return Account(terms, (times[-1] - times[0]) / tokens, len(batch))


def first_token(alone: Reply, batch_tokens: int | None) -> Account | None:
    """The prefill of a request that had the engine to itself."""
    if len(alone.outputs) < 2 or not alone.prompt_tokens:
        return None
    mix = _mix_of([alone])
    steps = math.ceil(prefill_steps(mix, batch_tokens)) + alone.first_chunk_tokens - 1
    return Account(added(overhead_terms(steps), prefill_terms(mix)), alone.ttft or 0.0, 1)


def slots_shown_by(burst: Sequence[Reply]) -> int | None:
    """How many requests of a burst decoded together, if the others had to wait for a slot."""
    if any(len(reply.outputs) < 2 for reply in burst):
        return None
    first = min(burst, key=lambda reply: reply.outputs[-1]).outputs
    middle = first[len(first) * 3 // 4]
    together = sum(reply.outputs[0] < middle for reply in burst)
    # The batch must have stopped growing, although all the others had been sent.
    is_full = together == sum(reply.outputs[0] < first[-1] for reply in burst)
    were_waiting = all(reply.sent < middle for reply in burst) and together < len(burst)
    # A server that is slow to take a thousand connections lets more of them run later.
    stayed_full = _most_at_once(burst) <= _OVERLAP * together + 1
    return together if is_full and were_waiting and stayed_full else None


def step_size_shown_by(burst: Sequence[Reply]) -> int | None:
    """The prompt tokens in a step, from the tokens of one reply while other prompts began."""
    if any(len(reply.outputs) != reply.output_tokens for reply in burst):
        return None
    first, *others = sorted(burst, key=lambda reply: reply.outputs[0])
    later = [reply for reply in others if first.outputs[0] < reply.outputs[0] < first.outputs[-1]]
    steps = bisect.bisect(first.outputs, later[-1].outputs[0]) - 1 if later else 0
    if steps < _MIN_GAPS or len(later) < _MIN_GAPS:
        return None
    tokens = sum(reply.prompt_tokens or 1 for reply in later)
    return 1 << round(math.log2(max(1.0, tokens / steps)))


def _most_at_once(replies: Sequence[Reply]) -> int:
    firsts = sorted(reply.outputs[0] for reply in replies)
    lasts = sorted(reply.outputs[-1] for reply in replies)
    return max(begun - bisect.bisect(lasts, time) for begun, time in enumerate(firsts, 1))


def _mix_of(replies: Sequence[Reply]) -> Mix:
    return Mix(
        statistics.fmean(reply.prompt_tokens or 1 for reply in replies),
        statistics.fmean(reply.output_tokens or 1 for reply in replies),
    )
