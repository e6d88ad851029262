"""Findings and limits on a simulated worker, in virtual time."""

import re
import statistics

import msgspec
import pytest

from agent.analysis.checks import registry
from agent.analysis.checks.baseline import Baseline
from agent.analysis.checks.causes import explain
from agent.analysis.checks.check import Check, Comparison
from agent.analysis.checks.traffic import QUEUEING
from agent.analysis.traffic.interval import Interval, Mean
from tests.support.traffic import Conditions, SimulatedWorker
from tests.support.traffic_watch import NOON

# The change, the findings that it must give, and those that are also true of it.
CHANGES = {
    "longer prompts": ({"prompt": 2000}, {"longer_prompts"}, {"queueing"}),
    "longer replies": ({"reply": 200, "rate": 0.9}, {"longer_replies"}, {"queueing"}),
    "more traffic": ({"rate": 3.2}, {"more_traffic", "queueing"}, set()),
    "a slower engine": ({"slowness": 2.2}, {"engine_slower"}, {"queueing"}),
    "a CPU hog": ({"slowness": 2.2, "cpu_wait": 0.55}, {"cpu_contention"}, {"queueing"}),
    "a hot GPU": ({"slowness": 2.2, "is_gpu_hot": True}, {"gpu_throttled"}, {"queueing"}),
    "failures": ({"failing": 0.5}, {"requests_failing"}, {"degraded"}),
    "preemptions": ({"preempted": 0.3}, {"kv_cache_full"}, set()),
}


@pytest.mark.parametrize("windows", [2, pytest.param(8, marks=pytest.mark.accuracy)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_its_finding_while_it_lasts_and_no_wrong_one(change, windows):
    changed, right, also_true = CHANGES[change]
    worker = SimulatedWorker(window=120)
    assert worker.run(360) == set()
    assert worker.run(150, **changed) - also_true == right
    for _ in range(windows):
        assert worker.run(120) - also_true == right <= worker.sidecar.findings.keys()
    assert all(abs(worker.sidecar.findings[name].since - NOON - 360) < 60 for name in right)
    usual = {name: getattr(Conditions(), name) for name in changed}
    assert worker.run(240, **usual) - also_true == right
    assert worker.run(240) == set()


def test_a_finding_says_since_when_by_how_much_why_and_what_to_try():
    worker = SimulatedWorker(window=60, prompt=48, spread=0, slots=8)
    worker.run(120)
    worker.run(120, prompt=3006)
    finding = worker.sidecar.findings["longer_prompts"]
    assert re.fullmatch(
        r"Since 12:0[12] UTC first-token p95 is \d+ ms, up from 2\d\.?\d? ms: "
        r"prompts grew from 50 to 3,008 tokens\.",
        finding.text,
    )
    assert "--ubatch-size" in finding.hint


@pytest.mark.parametrize("has_queue", [False, True])
def test_a_short_queue_keeps_its_finding_but_does_not_begin_one(has_queue):
    now, usual = (
        Interval(seconds=10, waiting=Mean(10, 4)),
        Interval(seconds=10, waiting=Mean(10, 0)),
    )
    causes, _ = explain(Comparison(now, usual, has_queue=has_queue))
    assert (QUEUEING in causes) == has_queue


def test_cache_misses():
    worker = SimulatedWorker(window=120, prompt=3000, cached=0.9)
    assert (worker.run(360), worker.run(240, cached=0.1) - {"queueing"}) == (
        set(),
        {"cache_misses"},
    )


def test_a_restart_with_worse_flags_is_named_until_they_are_restored():
    worker = SimulatedWorker(window=120)
    worker.run(240)
    worker.restart({"--ubatch-size": "1"}, kv_tokens=768)
    changes = ["KV cache tokens: 8,192 to 768", "--ubatch-size: default to 1"]
    assert worker.sidecar.status.restart_changes == changes
    assert worker.run(900, slowness=2.2) - {"queueing"} == {"changed_at_restart"}
    assert "; ".join(changes) in worker.sidecar.findings["changed_at_restart"].text
    worker.restart({})
    assert worker.run(600, slowness=1) == set()


def test_a_harmless_change_at_a_restart_is_not_blamed_later():
    worker = SimulatedWorker(window=120)
    worker.run(240)
    worker.restart({"--threads": "4"})
    assert worker.run(480) == set()
    assert worker.run(240, slowness=2.2) - {"queueing"} == {"engine_slower"}
    assert "cause is unknown" in worker.sidecar.findings["engine_slower"].text


def test_models_that_take_turns():
    worker, seen = SimulatedWorker(window=120), set()
    worker.run(240)
    for _ in range(12):
        worker.reload()
        seen |= worker.run(12)
    assert (seen, worker.run(120) and worker.sidecar.findings) == ({"model_reloads"}, {})


def test_the_baseline_can_be_stored():
    worker = SimulatedWorker(window=60)
    worker.run(120)
    stored = msgspec.json.decode(msgspec.json.encode(worker.sidecar.baseline), type=Baseline)
    assert (stored, stored.traffic.finished > 50) == (worker.sidecar.baseline, True)


def test_a_slowdown_has_its_own_figures_and_the_past_tense_once_it_is_over():
    worker = SimulatedWorker(rate=0.5, slots=64, spread=0.1)
    worker.run(900)
    for _ in range(100):
        if worker.run(5, slowness=6):
            break
    (finding,) = worker.sidecar.findings.values()
    assert finding.text.startswith("Since ")
    assert float(re.search(r"takes ([\d.]+) times as long", finding.text)[1]) > 5
    worker.run(50, slowness=1)
    assert all(each.text.endswith("This has ended.") for each in worker.sidecar.findings.values())


def test_a_spike_is_not_announced_after_it_has_ended():
    worker = SimulatedWorker(rate=2, slots=64, spread=0.1)
    worker.run(900)
    during = worker.run(100, slowness=6) | worker.run(30, slowness=1)
    assert worker.run(300) <= during


def test_a_new_check_needs_only_its_row(monkeypatch):
    def describe(comparison):
        return "a GPU is hot" if comparison.now.gpu_throttled.value else None

    hot = Check("hot_gpu", "Cool it.", describe, shows_in=lambda part: part.gpu_throttled.value)
    monkeypatch.setattr(registry, "CHECKS", (*registry.CHECKS, hot))
    worker = SimulatedWorker(window=60)
    assert worker.run(60) == set()
    assert worker.run(90, is_gpu_hot=True) == {"hot_gpu"}
    assert worker.sidecar.findings["hot_gpu"].hint == "Cool it."


@pytest.mark.accuracy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("rate", [0, 0.05, 1.5])
def test_a_day_of_steady_traffic_raises_nothing(rate):
    worker = SimulatedWorker(rate=rate, failing=0.005, slo_ttft=5, slo_e2e=10)
    assert worker.run(86400) == set()


def test_the_wait_for_a_slot_counts_against_a_limit():
    worker = SimulatedWorker(window=120, rate=2.9, slo_ttft=1)
    worker.run(600)
    seen = [seconds for ended, seconds in worker.first_tokens if ended > 480]
    ttft = worker.sidecar.recent.latency.ttft
    assert ttft.mean == pytest.approx(statistics.mean(seen), rel=0.01)
    assert worker.sidecar.status.latency.ttft.p95 < 0.2 < 1 < ttft.p95
    assert "first-token p95 was " in worker.sidecar.degradation


def test_a_few_failures_are_not_enough_for_degraded():
    worker = SimulatedWorker(window=60, rate=0.05, failing=1)
    assert "degraded" not in worker.run(600)


def test_a_missed_limit_must_last_before_it_is_degraded():
    worker = SimulatedWorker(window=60, rate=20, slots=64, failing=0.4)
    assert "degraded" not in worker.run(10)
    assert "degraded" in worker.run(10)
    assert not worker.sidecar.fails_most_requests


def test_an_outage_is_degraded_within_seconds_and_until_it_ends():
    worker = SimulatedWorker(window=60, rate=20, slots=64, failing=1)
    assert "degraded" not in worker.run(4)
    assert "degraded" in worker.run(4)
    assert worker.sidecar.fails_most_requests
    worker.run(75, failing=0)
    assert worker.sidecar.degradation is None
    assert not worker.sidecar.fails_most_requests


@pytest.mark.parametrize("kind", ["invalid_request", "cancelled"])
def test_a_client_s_own_mistakes_do_not_count(kind):
    worker = SimulatedWorker(window=60, failing=0.9, failure=kind, rate=5)
    assert (worker.run(120), worker.sidecar.recent.error_ratio) == (set(), 0)


def test_a_worker_at_its_limit_does_not_flap():
    worker, changes, was = SimulatedWorker(window=120, failing=0.25), 0, False
    for _ in range(600):
        changes += (now := "degraded" in worker.run(4)) != was
        was = now
    assert 1 <= changes <= 12
