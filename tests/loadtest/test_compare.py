"""`compare`, and the saved reports of our own load tests."""

import json
import random

import msgspec
import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from agent.errors import UsageError
from agent.loadtest.bench import compare as comparing
from agent.loadtest.bench import export
from agent.loadtest.generator.load import ClientLoad
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.results import BenchResult
from agent.loadtest.generator.statistics import summarise
from agent.loadtest.saved import own
from agent.schema.calibration import Calibration, Setup, Sustained
from agent.schema.capacity import Slo
from tests.support.programs import PATIENCE, outside_program

LONG_NAME = "acme/Chat_70B_Instruct_FP8_dynamic_with_a_very_long_name"


def compare(before, after, max_regression):
    results = (
        own.of_bench(result) if isinstance(result, BenchResult) else own.of_calibration(result)
        for result in (before, after)
    )
    return comparing.compare(*results, max_regression)


def saved(path, document):
    path.write_bytes(msgspec.json.encode(document))
    return path


def bench(pace=1.0, jitter=0.02, seed=0, failing=0, **fields):
    rng, replies, now = random.Random(seed), [], 0.0
    for index in range(40):
        seconds = pace * rng.lognormvariate(0, jitter)
        times = {"planned": now, "sent": now, "outputs": [now + seconds / 4, now + seconds]}
        now += seconds
        error = "server_error" if index < failing else None
        replies.append(Reply(**times, ended=now, prompt_tokens=200, output_tokens=9, error=error))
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


@pytest.fixture
def reports(commands, tmp_path):
    """The HTML of bench, compare and plan."""
    setup = Setup(backend="vllm", engine_version="0.32", host="gpu-7", options={"slo_ttft": "0.5"})
    result = bench(model=LONG_NAME, setup=setup, time=1_796_076_900)
    path, page = commands.save(result), tmp_path / "r.html"
    pages = [export.as_html(result)]
    workload = ("--input-tokens", 200, "--output-tokens", 9, "--rate", 3, "--price-per-hour", 2)
    for arguments in (("compare", path, path), ("plan", path, *workload)):
        commands.run(*arguments, "--html", page)
        pages.append(page.read_text())
    return pages


def test_every_report_says_what_was_measured_where_and_when(reports):
    facts = (LONG_NAME, "vLLM 0.32", "gpu-7", "2026-11-30 22:15:00 UTC", "200 tokens in, 9 out")
    for text in reports:
        assert [fact for fact in facts if f"<td>{fact}</td>" not in text] == []
        assert "first token within 0.5 s" in text


@pytest.mark.slow
def test_no_report_is_cut_off_on_a_phone_or_a_laptop(reports):
    chromium = outside_program("chromium", "CHROMIUM", "apt-get install chromium")
    too_wide = """[...document.querySelectorAll("html, .scroll")]
        .filter(box => box.scrollWidth > box.clientWidth).length"""
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        for text in reports:
            # The charts take long to load, and fit any width.
            page.set_content(text.partition("<script>")[0])
            for width in (360, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(too_wide) == 0
