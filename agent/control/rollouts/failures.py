"""Compares the shares of requests that failed, and of those that were rejected.

If the groups are equal, a block's failures fall to each in proportion to its requests. A block is
one round of a bet against that, however many failures it has, since failures come in bursts.
"""

import math
from collections.abc import Callable, Sequence

from agent.control.rollouts.blocks import Block, Part, totals
from agent.control.rollouts.imbalance import Imbalance
from agent.control.rollouts.records import Measure, MeasureName
from agent.control.rollouts.sequences import log_evidence, share_range
from agent.schema.slices import Slice

# The chance that an equal candidate is ever called worse by each measure.
_RISKS = {"failures": 0.006, "rejected": 0.001}
_RANGE_RISK = 0.01
# The share of requests by which the groups may differ and still be the same.
TOLERANCE = 0.02
# A smaller difference, down to this one, counts only with so many times the evidence.
_SMALLEST = 0.005
_MORE_EVIDENCE = 100
# The wait in the queue, in service times, of a group that queues at times and of one that is full.
_QUEUEING = 0.25
_FULL = 2.0
_Count = Callable[[Slice], int]


def compare_failures(blocks: Sequence[Block], imbalance: Imbalance) -> list[Measure]:
    """Return the measures of all failures, and of the rejected requests among them."""
    baseline, candidate = totals(blocks)
    if not blocks:
        return [Measure("failures"), Measure("rejected")]
    if any(all(one.successes is None for one in part.slices) for part in (baseline, candidate)):
        note = "The engine shows no successful requests, so the share that fails is unknown."
        return [Measure("failures", note=note), Measure("rejected", note=note)]
    pairs = [(block.baseline.whole, block.candidate.whole) for block in blocks]
    swapped = [(new, old) for old, new in pairs]
    may_blame = _owns_its_rejections(candidate, baseline, imbalance)
    may_praise = _owns_its_rejections(baseline, candidate, imbalance.reversed())

    def measure(name: MeasureName, errors: _Count) -> Measure:
        def everything(one: Slice) -> int:
            return errors(one) + one.rejected

        made = _measured(name, baseline, candidate, everything)
        if _fails_more(pairs, everything if may_blame else errors, imbalance.extra, _RISKS[name]):
            made.verdict, made.low = "worse", max(0.0, made.low or 0)
        elif _fails_more(
            swapped, everything if may_praise else errors, imbalance.spared, _RISKS[name]
        ):
            made.verdict, made.high = "better", min(0.0, made.high or 0)
        elif (made.high or 0) <= TOLERANCE:
            made.verdict = "same"
        elif name == "rejected" and not may_blame and (made.change or 0) > _SMALLEST:
            cause = "it has more work" if imbalance.extra else "the baseline is near its limit too"
            made.note = f"The candidate rejects more requests, but {cause}."
        return made

    return [measure("failures", lambda one: one.failed), measure("rejected", lambda _: 0)]


def _owns_its_rejections(part: Part, other: Part, imbalance: Imbalance) -> bool:
    """An equal worker rejects requests too if it has more work, or by chance if both are full."""
    if imbalance.has_less_room:
        return True
    if imbalance.extra:
        return False
    wait = other.mean(lambda one: one.wait) or 0
    service = other.mean(lambda one: one.service) or 0
    has_longer_queue = (part.mean(lambda one: one.wait) or 0) > 2 * wait
    return wait <= (_QUEUEING if has_longer_queue else _FULL) * service


def _measured(name: MeasureName, baseline: Part, candidate: Part, count: _Count) -> Measure:
    old = share_range(baseline.total(count), baseline.ended, _RANGE_RISK)
    new = share_range(candidate.total(count), candidate.ended, _RANGE_RISK)
    return Measure(
        name,
        baseline=old.value,
        candidate=new.value,
        change=new.value - old.value,
        low=new.low - old.high,
        high=new.high - old.low,
    )


def _fails_more(
    pairs: Sequence[tuple[Part, Part]], count: _Count, extra_work: float, risk: float
) -> bool:
    """Return whether the second of each pair fails more than its `extra_work` explains."""
    odds = math.exp(extra_work)
    rounds = []
    failed, ended = [0, 0], [0, 0]
    for pair in pairs:
        usual, own = (part.total(count) for part in pair)
        others, requests = (part.ended for part in pair)
        if own + usual:
            rounds.append((own / (own + usual), odds * requests / (odds * requests + others)))
        failed = [failed[0] + usual, failed[1] + own]
        ended = [ended[0] + others, ended[1] + requests]
    excess = failed[1] / ended[1] - failed[0] / ended[0]
    needed = 1 / risk if excess > TOLERANCE else _MORE_EVIDENCE / risk
    return excess > _SMALLEST and log_evidence(rounds) >= math.log(needed)
