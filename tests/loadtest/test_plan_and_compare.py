"""`plan` and `compare`, on saved results."""

import json
import random

import msgspec
import pytest
from msgspec.structs import replace

from agent.cli.commands.plan import size_fleet
from agent.errors import UsageError
from agent.loadtest.bench.compare import compare
from agent.loadtest.generator.load import ClientLoad
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.results import BenchResult
from agent.loadtest.generator.statistics import summarise
from agent.schema.calibration import Calibration, Setup, Sustained
from agent.schema.capacity import Costs, Estimate, Mix, PerformanceModel, Slo

# Ten requests a second for 1,000 tokens in and 1 out.
MODEL = PerformanceModel(costs=Costs(prefill_token=1e-4), slots=4, context_tokens=4096)
WORKLOAD = ("--input-tokens", 1000, "--output-tokens", 1, "--rate", 25)


def saved(path, document, encoding="utf-8"):
    path.write_text(msgspec.json.encode(document).decode(), encoding)
    return path


def bench(pace=1.0, jitter=0.02, seed=0, failing=0, **fields):
    rng, replies, now = random.Random(seed), [], 0.0
    for index in range(40):
        seconds = pace * rng.lognormvariate(0, jitter)
        times = {"planned": now, "sent": now, "outputs": [now + seconds / 4, now + seconds]}
        now += seconds
        error = "server_error" if index < failing else None
        replies.append(Reply(**times, ended=now, output_tokens=9, error=error))
    run = summarise(replies, 1, ClientLoad(), Slo())
    return BenchResult(backend="vllm", runs=[run], **fields)


def calibration(rate, limited_by="throughput", spread=0.01):
    held = Sustained(
        concurrency=4,
        limited_by=limited_by,
        output_tokens_per_second=rate,
        repeats=[rate] * 3,
        spread=spread,
    )
    return Calibration(sustained=held)


@pytest.mark.parametrize(
    ("document", "encoding"),
    [
        (Calibration(performance=MODEL), "utf-8"),
        ({"phase": "ready", "estimate": Estimate(model=MODEL)}, "utf-16"),
    ],
)
def test_plan_reads_a_calibration_or_a_status(programs, tmp_path, document, encoding):
    done = programs.run("plan", saved(tmp_path / "r.json", document, encoding), *WORKLOAD, "--json")
    plan = json.loads(done.stdout)
    assert (plan["requests_per_second_per_worker"], plan["workers_needed"]) == (10, 3)
    assert (plan["limited_by"], plan["low"] < 10 < plan["high"]) == ("prefill", True)


def test_plan_says_why_it_has_no_answer():
    too_strict = size_fleet(MODEL, Mix(1000, 1), 25, Slo(ttft=0.05))
    assert (too_strict.workers_needed, "--slo-ttft" in too_strict.note) == (None, True)
    vague = size_fleet(
        replace(MODEL, uncertainty=[[0, 0, 0, 1e-4, 0, 0, 0]]), Mix(1000, 1), 25, Slo()
    )
    assert (vague.workers_needed, vague.high, vague.workers_needed_at_most) == (None, None, 8)
    with pytest.raises(UsageError, match="context length of 4,096"):
        size_fleet(MODEL, Mix(4000, 100), 1, Slo())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Sustains 100", "not a JSON object"),
        ('{"runs": []}', "not the output of calibrate"),
        ('{"sustained": null}', "no performance model"),
        ('{"sustained": 7}', "not a valid result"),
    ],
)
def test_plan_names_what_is_wrong_with_a_file(programs, text, words):
    done = programs.run("plan", "/dev/stdin", *WORKLOAD, input=text)
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_regression_must_exceed_both_the_limit_and_the_noise():
    assert compare(bench(), bench(1.2, seed=1), 0.05).regressed
    assert not compare(bench(), bench(1.2, seed=1), 0.3).regressed
    assert not compare(bench(1.2), bench(seed=1), 0.05).regressed
    noisy = compare(bench(jitter=0.6), bench(1.2, jitter=0.6), 0.05)
    assert (noisy.regressed, noisy.changes[0].verdict) == (False, "inconclusive")


def test_equal_engines_seldom_differ():
    results = [bench(jitter=0.3, seed=seed) for seed in range(100)]
    pairs = zip(results[::2], results[1::2], strict=True)
    assert sum(compare(*pair, 0.05).regressed for pair in pairs) <= 2


def test_a_heading_never_hides_an_inconclusive_row():
    noisy = compare(bench(jitter=0.6), bench(1.2, jitter=0.6), 0.05)
    assert noisy.inconclusive
    assert noisy.heading.startswith("A regression cannot be ruled out")
    assert compare(bench(), bench(), 0.05).heading == "No regression was found"


def test_a_second_test_that_ended_in_an_error_is_a_regression():
    assert compare(bench(), replace(bench(), runs=[], error="The engine died."), 0.05).regressed


@pytest.mark.parametrize("failing", [5, 15, 30, 39, 40])
def test_failing_requests_are_a_regression(failing):
    changes = compare(bench(), bench(failing=failing), 0.05).changes
    assert {each.figure: each.verdict for each in changes}["success ratio"] == "regression"


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (calibration(70), "regression"),
        (calibration(98), "unchanged"),
        (calibration(130, "budget"), "improvement"),
        (calibration(70, "budget"), "inconclusive"),
        (calibration(70, spread=0.3), "inconclusive"),
        (Calibration(error="The engine stopped answering."), "regression"),
    ],
)
def test_two_calibrations(after, verdict):
    assert compare(calibration(100), after, 0.05).changes[0].verdict == verdict


def test_results_that_cannot_be_compared():
    with pytest.raises(UsageError, match="one of each"):
        compare(bench(), calibration(1), 0.05)
    other_load = bench()
    other_load.runs[0].concurrency = 2
    with pytest.raises(UsageError, match="no load in common"):
        compare(bench(), other_load, 0.05)


def test_compare_shows_the_set_up_draws_charts_and_fails_a_build(programs, tmp_path):
    before = saved(tmp_path / "a.json", bench(setup=Setup(flags={"--threads": "8"})))
    after = saved(tmp_path / "b.json", bench(1.5, setup=Setup(flags={"--threads": "<b>2"})))
    done = programs.run("compare", before, after, "--html", tmp_path / "r.html")
    assert (done.returncode, "8 before, <b>2 after" in done.stdout) == (1, True)
    page = (tmp_path / "r.html").read_text()
    assert ("&lt;b&gt;2" in page, '"name": "after"' in page) == (True, True)
    same = programs.run("compare", before, before, "--json")
    assert (same.returncode, json.loads(same.stdout)["setup_differences"]) == (0, [])
