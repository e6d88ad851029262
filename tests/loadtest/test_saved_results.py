"""Reading the results of other load testers, for `plan` and `compare`."""

import json

import pytest
from pytest import approx

from agent.errors import CommandError, UsageError
from agent.loadtest.generator.results import Level
from agent.loadtest.saved.files import read_result
from agent.loadtest.saved.source import source_of
from tests.loadtest import saved
from tests.loadtest.saved import FORMS, MODEL_NAME, PRIVATE, Load

WORKLOAD = ("--input-tokens", 500, "--output-tokens", 100, "--rate", 30)
each_form = pytest.mark.parametrize("form", FORMS)
each_tool = pytest.mark.parametrize(
    "form", [saved.vllm, saved.sglang, saved.guidellm, saved.aiperf]
)


@each_form
def test_every_form_gives_the_same_figures(commands, form):
    load = Load()
    result = read_result(commands.save(form(load)))
    assert PRIVATE not in repr(result)
    (run,) = result.runs
    assert run.succeeded == 400
    assert run.failed == 0
    has_load = form not in (saved.aiperf_csv, saved.aiperf_records)
    assert run.level == (Level(concurrency=8) if has_load else None)
    assert run.requests_per_second == approx(load.rate, rel=1e-3)
    assert run.output_tokens_per_second == approx(100 * load.rate, rel=1e-3)
    assert run.mix.input_tokens == 500
    assert run.mix.output_tokens == 100
    assert run.timings["ttft"].p50 == approx(0.035)
    assert run.timings["tpot"].mean == approx(load.tpot, rel=1e-3)


@each_tool
def test_one_model_is_fitted_to_several_files(commands, form):
    loads = [Load(1), Load(8), Load(32), Load(32, prompt=1500), Load(32, reply=400)]
    files = [commands.save(form(load)) for load in loads]
    unseen = Load(24, prompt=1200, reply=200)
    asked = ("--input-tokens", 1200, "--output-tokens", 200, "--concurrency", 24, "--rate", 30)
    plan = commands.json("plan", *files, *asked)
    assert plan["requests_per_second_per_worker"] == approx(unseen.rate, rel=0.08)
    assert plan["low"] < unseen.rate < plan["high"]
    assert commands.json("plan", *reversed(files), files[0], *asked)["low"] == plan["low"]


@each_form
@pytest.mark.parametrize(
    ("succeeded", "reason"), [(0, "all 100 requests failed"), (70, "30 of 100 requests failed")]
)
def test_a_run_whose_requests_failed_is_refused(commands, form, succeeded, reason):
    good = commands.save(form(Load()))
    failed = commands.save(form(Load(succeeded=succeeded, failed=100 - succeeded)))
    for arguments in (("plan", good, failed, *WORKLOAD), ("compare", failed, good)):
        with pytest.raises(UsageError, match=f"{failed.name} cannot .* {reason}") as refusal:
            commands.run(*arguments)
        assert PRIVATE not in str(refusal.value)


def test_a_sweep_is_used_without_its_failed_run(commands):
    sweep = commands.save(saved.guidellm(Load(1), Load(8), Load(64, failed=300, pace=0.1)))
    plan = commands.json("plan", sweep, *WORKLOAD, "--concurrency", 8)
    assert plan["requests_per_second_per_worker"] == approx(Load().rate, rel=0.05)
    assert "300 of 700 requests failed at concurrency 64" in " ".join(plan["warnings"])


def test_a_rare_failure_is_only_mentioned(commands):
    plan = commands.json("plan", commands.save(saved.vllm(Load(failed=1))), *WORKLOAD)
    assert "1 of 401 requests failed" in " ".join(plan["warnings"])


@each_form
def test_compare_finds_a_slower_engine_and_new_failures(commands, form):
    before = commands.save(form(Load()))
    assert "No regression was found" in commands.run("compare", before, before)
    with pytest.raises(CommandError, match=r"output tokens/s.*ttft p50"):
        commands.run("compare", before, commands.save(form(Load(pace=1.5))))
    with pytest.raises(CommandError, match="success ratio"):
        commands.run("compare", before, commands.save(form(Load(failed=100))))


@each_tool
def test_no_key_or_generated_text_is_repeated(commands, tmp_path, form):
    path, page = commands.save(form(Load())), tmp_path / "page.html"
    assert PRIVATE in path.read_text()
    for arguments in (("plan", path, *WORKLOAD), ("compare", path, path)):
        assert PRIVATE not in commands.run(*arguments)
        assert PRIVATE not in commands.run(*arguments, "--json", "--html", page)
        assert PRIVATE not in page.read_text()


@pytest.mark.slow
@each_tool
def test_a_wrong_value_in_any_field_is_neither_a_crash_nor_quoted(commands, form):
    def changed(node, value):
        for key in range(min(2, len(node))) if isinstance(node, list) else list(node):
            original, node[key] = node[key], value
            yield
            node[key] = original
            if isinstance(original, dict | list):
                yield from changed(original, value)

    document, path = json.loads(form(Load())), commands.save("")
    for value in (None, float("nan"), -1, 10**400, [PRIVATE], PRIVATE):
        for _ in changed(document, value):
            path.write_text(json.dumps(document))
            try:
                source_of(read_result(path))
            except UsageError as refusal:
                message = str(refusal)
                assert PRIVATE not in message


def test_gaps_between_chunks_of_several_tokens_do_not_slow_the_model(commands):
    gaps = {load: 4 * 1000 * load.tpot for load in (Load(1), Load(8))}
    texts = (saved.vllm(load, mean_itl_ms=gap, median_itl_ms=gap) for load, gap in gaps.items())
    plan = commands.json("plan", *map(commands.save, texts), *WORKLOAD, "--concurrency", 8)
    assert plan["requests_per_second_per_worker"] == approx(Load(8).rate, rel=0.05)


def test_sglang_states_the_engine_s_limits_and_flags(commands):
    path = commands.save(saved.sglang(Load(), server={"dp_size": 2}))
    setup = read_result(path).setup
    assert setup.limits == {"concurrency": 96, "kv_tokens": 800_000}
    assert setup.flags == {"--tp-size": "2", "--dp-size": "2", "--disable-overlap-schedule": "True"}


def test_sglang_s_failures_are_unknown_without_its_details(commands):
    path = commands.save(saved.sglang(Load(), errors=None))
    comparison = commands.json("compare", path, path)
    assert "success ratio" not in [change["figure"] for change in comparison["changes"]]
    assert "The first result does not say whether any request failed." in comparison["notes"]


def test_appended_runs_are_matched_by_their_load_and_lengths(commands):
    loads = [Load(8), Load(8, prompt=4000), Load(32)]
    before = commands.save("".join(map(saved.sglang, loads)))
    after = commands.save("".join(map(saved.sglang, reversed(loads))))
    changes = commands.json("compare", before, after)["changes"]
    assert {change["change"] for change in changes} == {0}
    assert len({change["load"] for change in changes}) == 3


def test_a_list_of_results_is_read_like_appended_ones(commands):
    listed = commands.save(f"[{saved.vllm(Load(1))},\n{saved.vllm(Load(8))}]")
    assert [run.title for run in read_result(listed).runs] == ["concurrency 1", "concurrency 8"]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (saved.sglang(Load(model="acme/chat-70b")), "the model"),
        (saved.sglang(Load(), server={"tp_size": 4}), r"--tp-size \(2 and 4\)"),
        (saved.sglang(Load(), server={"disable_radix_cache": True}), "--disable-radix-cache"),
    ],
    ids=["model", "flag", "switch"],
)
def test_different_deployments_are_not_fitted_together(commands, other, difference):
    one = saved.sglang(Load())
    for files in ([one, other], [one + other]):
        with pytest.raises(UsageError, match=f"differ in {difference}"):
            commands.run("plan", *map(commands.save, files), *WORKLOAD)


@pytest.mark.parametrize(
    ("strategy", "title"),
    [
        ({"type_": "synchronous"}, "concurrency 1"),
        ({"type_": "throughput", "max_concurrency": 512}, "concurrency 512"),
        ({"type_": "poisson", "rate": 2.5, "max_concurrency": 512}, "2.5/s"),
    ],
)
def test_guidellm_s_kinds_of_load(commands, strategy, title):
    path = commands.save({"benchmarks": [saved.guidellm_benchmark(Load(), strategy)]})
    assert read_result(path).runs[0].title == title


def test_a_light_rate_is_not_taken_for_its_concurrency_limit(commands):
    light = saved.vllm(Load(8), max_concurrency=500, request_rate=Load(8).rate)
    plan = commands.json("plan", commands.save(light), *WORKLOAD, "--concurrency", 8)
    assert plan["requests_per_second_per_worker"] == approx(Load(8).rate, rel=0.15)


@pytest.mark.parametrize(
    ("resave", "encoding"),
    [
        (lambda text: text.replace(",", ";").replace(".", ","), "utf-8-sig"),
        (lambda text: text.replace(",", ";").replace(".", ",", 6), "utf-8"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (lambda text: "Run of Monday,,\n" + text.replace("\r\n", ",,\r"), "utf-8"),
    ],
)
def test_a_csv_file_that_a_spreadsheet_has_saved(commands, resave, encoding):
    text = saved.aiperf_csv(Load())
    original = read_result(commands.save(text))
    assert read_result(commands.save(resave(text), encoding)).runs == original.runs


def test_a_result_says_what_it_measured_where_and_when(commands):
    source = source_of(read_result(commands.save(saved.guidellm(Load(), Load(prompt=2000)))))
    assert source.model == MODEL_NAME
    assert source.host == "gpu-7"
    assert source.measured == "2026-11-30 22:15:00 UTC"
    assert source.lengths == "500 to 2,000 tokens in, 100 out"
    local = source_of(read_result(commands.save(saved.vllm(Load()))))
    assert local.measured == "2026-11-30 22:15:00 local time"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("Sustains 100", "not a JSON object"),
        ('{"name": "x"}', "not a known kind of result"),
        (saved.sglang(Load()) + saved.sglang(Load())[:200], "line 2: This is not valid JSON"),
        (saved.aiperf_csv(Load())[:200], "no row for Request Count"),
        (saved.aiperf_csv(Load()) * 2, "is given twice"),
        (saved.vllm(Load(), total_output_tokens=0), "no counts of tokens"),
        ('{"benchmarks": []}', "has no runs"),
        ('{"sustained": null}', "no performance model"),
        ('{"sustained": 7}', "not a valid result"),
        ('{"a": ' + "[" * 100_000, "too deep"),
    ],
    ids=lambda value: value[:20],
)
def test_plan_names_what_is_wrong_with_a_file(commands, text, words):
    with pytest.raises(UsageError, match=words):
        commands.run("plan", commands.save(text), *WORKLOAD)
