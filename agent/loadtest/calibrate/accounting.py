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
    # The number of steps that had each size of batch.
    steps: dict[int, float] = collections.defaultdict(float)
    batches = []
    for reply in streams:
        tokens_per_gap = decode_steps(_mix_of([reply])) / (len(reply.outputs) - 1)
        for before, after in itertools.pairwise(reply.outputs):
            middle = (before + after) / 2
            batch = max(1, bisect.bisect(firsts, middle) - bisect.bisect_left(lasts, middle))
            # One step gives a token to every request that is decoding.
            steps[batch] += tokens_per_gap / batch
            batches.append(batch)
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
    return Account(terms, seconds, sorted(batches)[len(batches) * 3 // 4])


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
    return together if is_full and were_waiting else None


def _mix_of(replies: Sequence[Reply]) -> Mix:
    return Mix(
        statistics.fmean(reply.prompt_tokens or 1 for reply in replies),
        statistics.fmean(reply.output_tokens or 1 for reply in replies),
    )
