"""The search, on engines that are formulas."""

import asyncio

import pytest

from agent.loadtest.calibrate.search import Search, Trial
from agent.loadtest.generator.results import BenchRun
from agent.loadtest.generator.statistics import distribution
from agent.schema.capacity import Slo


def search(slots, limits=None, cap=1024, queues=True):
    """Past `slots`, requests wait their turn or, without `queues`, all slow down."""
    limits, tried = limits or Slo(), []

    async def measure(concurrency):
        tried.append(concurrency)
        over = max(1, concurrency / slots)
        ttft, tpot = (0.1 + over - 1, 0.01) if queues else (0.1, 0.01 * over)
        run = BenchRun(
            output_tokens_per_second=100.0 * min(concurrency, slots),
            ttft=distribution([ttft]),
            tpot=distribution([tpot]),
        )
        missed = "ttft" if ttft > (limits.ttft or 1e9) else None
        return Trial(concurrency, run, "tpot" if tpot > (limits.tpot or 1e9) else missed)

    found = Search(measure, limits, cap, "max_concurrency")
    asyncio.run(found.run())
    return found.best.concurrency, found.limited_by, tried


def test_every_knee_is_found_within_a_tenth_and_without_a_flood():
    for slots in range(1, 200):
        knee, limited_by, tried = search(slots)
        assert (knee, limited_by) == (pytest.approx(slots, rel=0.1), "throughput")
        assert tried[0] == 1
        assert max(tried) < 4 * slots
        assert len(tried) == len(set(tried)) <= 14


@pytest.mark.parametrize(
    ("limits", "queues", "highest", "limited_by"),
    [
        (Slo(ttft=0.6), True, 18, "ttft"),
        (Slo(tpot=0.03), False, 36, "tpot"),
        # A queue never lengthens the time per token, and this limit is out of reach.
        (Slo(tpot=0.03), True, 12, "throughput"),
        (Slo(ttft=500), True, 12, "throughput"),
    ],
)
def test_with_limits_it_finds_the_highest_load_within_them(limits, queues, highest, limited_by):
    found, why, tried = search(12, limits, queues=queues)
    assert (0.9 * highest <= found <= highest, why) == (True, limited_by)
    assert max(tried) <= 64


@pytest.mark.parametrize(
    ("slots", "answer"), [(99, (16, "max_concurrency")), (12, (12, "throughput"))]
)
def test_the_cap_is_the_answer_only_if_it_still_gains(slots, answer):
    assert search(slots, cap=16)[:2] == answer
