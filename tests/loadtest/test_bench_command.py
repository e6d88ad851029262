"""`enginewatch bench` against simulated engines and scripted faults."""

import asyncio
import csv
import itertools
import json
import signal
import socket
import time

import pytest
from aiohttp import web
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.loadtest.support import completion, openai_server
from tests.support.programs import ENGINEWATCH, free_port, wait_for

pytestmark = pytest.mark.slow


def bench(programs, url, *options):
    done = programs.run("bench", "--engine-url", url, "--json", "--output-tokens", 4, *options)
    return done, json.loads(done.stdout or '{"runs": []}')["runs"]


@pytest.fixture
def recorded(servers):
    """A server's URL, and the path and body of each POST to it."""
    posts = []

    async def generate(request):
        posts.append((request.path, await request.json()))
        return web.Response() if "profile" in request.path else await completion(request)

    return openai_server(servers, generate, owned_by="vllm"), posts


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("backend", ["tgi", "vllm"])
def test_a_sweep_sends_what_was_asked_and_no_more(programs, servers, backend, processes):
    engine = servers.simulated(backend, slots=8, ttft=0.15)
    options = ("--concurrency", "2,4", "--requests", 6, "--warmup", 5, "--input-tokens", 50)
    done, runs = bench(programs, engine.url, *options, "--processes", processes)
    assert done.returncode == 0, done.stderr
    assert [(run["concurrency"], run["succeeded"]) for run in runs] == [(2, 6), (4, 6)]
    assert all(run["most_open"] <= run["concurrency"] for run in runs)
    assert (len(engine.served), engine.most_open <= 4) == (22, True)
    assert runs[1]["prompt_tokens"]["p50"] == 50
    assert (runs[1]["itl"]["count"], runs[1]["ttft"]["min"] >= 0.15) == (18, True)


@pytest.mark.parametrize(("streams", "processes"), [(256, 1), (4, 3)])
def test_all_streams_are_open_at_once(programs, servers, streams, processes):
    everyone = asyncio.Barrier(streams)

    async def generate(request):
        await everyone.wait()
        return await completion(request)

    options = ("--concurrency", streams, "--requests", streams, "--warmup", 0)
    _, (run,) = bench(
        programs, openai_server(servers, generate), *options, "--processes", processes
    )
    assert (run["succeeded"], run["most_open"]) == (streams, streams)


@pytest.mark.parametrize("processes", [1, 2])
def test_an_open_loop_does_not_wait_for_replies(programs, servers, processes):
    everyone = asyncio.Barrier(12)

    async def generate(request):
        await everyone.wait()
        return await completion(request)

    options = ("--rate", 20, "--requests", 6, "--warmup", 0, "--gpus", 2, "--per-gpu")
    _, (run,) = bench(
        programs, openai_server(servers, generate), *options, "--processes", processes
    )
    assert (run["rate"], run["concurrency"], run["succeeded"]) == (40, None, 12)
    assert run["per_gpu"]["requests_per_second"] == run["requests_per_second"] / 2
    assert run["send_delay"]["count"] == 12


def test_a_trace_is_replayed_on_its_own_times(programs, recorded, tmp_path):
    (trace := tmp_path / "t.csv").write_text(
        "Timestamp,Request tokens,Response tokens\n10,30,2\n11,90,3\n14,60,5\n"
    )
    options = ("--trace", trace, "--time-scale", "0.1,0.05", "--warmup", 0)
    programs.run("bench", "--engine-url", recorded[0], *options, "--dump", tmp_path / "dump")
    dumped = [json.loads(line) for line in (tmp_path / "dump").read_text().splitlines()]
    for replies, scale in ((dumped[:3], 0.1), (dumped[3:], 0.05)):
        planned = sorted(reply["planned"] for reply in replies)
        assert [each - planned[0] for each in planned] == pytest.approx(
            [0, scale, 4 * scale], abs=1e-3
        )
    assert sorted(body["max_tokens"] for _, body in recorded[1]) == [2, 2, 3, 3, 5, 5]


def test_a_dry_run_needs_no_engine_and_reads_a_pipe(programs):
    trace = "Timestamp,Request tokens,Response tokens\n10,30,2\n11,90,3\n"
    done = programs.run("bench", "--dry-run", "--trace", "/dev/stdin", input=trace)
    planned = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["at"], each["input_tokens"]) for each in planned] == [(0, 30), (1, 90)]
    assert "--engine-url" in programs.run("bench").stderr


def test_failures_are_counted_by_kind(programs, servers):
    async def in_a_stream(text):
        return web.Response(text=f'data: {{"choices": [{{"text": "a"}}]}}\n\n{text}')

    async def refuse(status):
        return web.Response(status=status)

    faults = itertools.cycle(
        [
            completion,
            lambda _: refuse(429),
            lambda _: refuse(400),
            lambda _: in_a_stream('data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n'),
            lambda _: in_a_stream(""),
            lambda _: asyncio.Event().wait(),
        ]
    )
    url = openai_server(servers, lambda request: next(faults)(request))
    done, (run,) = bench(programs, url, "--requests", 6, "--warmup", 0, "--timeout", 2)
    kinds = ("overloaded", "invalid_request", "server_error", "cut_short", "timeout")
    assert (done.returncode, run["succeeded"], run["errors"]) == (0, 1, dict.fromkeys(kinds, 1))
    assert run["duration"] >= 2


def test_with_no_success_it_exits_1_with_the_figures(programs, servers):
    async def refuse(_):
        return web.Response(status=500)

    done, (run,) = bench(programs, openai_server(servers, refuse), "--requests", 3)
    assert (done.returncode, run["failed"], run["ttft"], run["goodput"]) == (1, 3, None, 0)
    assert "3 server_error" in done.stderr


def test_warm_up_has_the_run_s_settings_and_lies_outside_the_profile(programs, recorded):
    url, posts = recorded
    options = ("--temperature", 0.7, "--top-p", 0.9, "--no-ignore-eos", "--model", "other")
    bench(programs, url, *options, "--requests", 3, "--warmup", 2, "--profile")
    route = ["/v1/completions"]
    assert [path for path, _ in posts] == [
        *route * 2,
        "/start_profile",
        *route * 3,
        "/stop_profile",
    ]
    bodies = [body for _, body in posts if body]
    settings = {(b["model"], b["temperature"], b["top_p"], b.get("ignore_eos")) for b in bodies}
    assert settings == {("other", 0.7, 0.9, None)}
    assert len({body["prompt"].split()[0] for body in bodies}) == 5


def test_chats_grow_turn_by_turn(programs, recorded):
    _, (run,) = bench(programs, recorded[0], "--turns", 3, "--requests", 4, "--warmup", 0)
    assert [len(body["messages"]) for _, body in recorded[1]] == [1, 3, 5, 1]
    assert recorded[1][1][1]["messages"][1] == {"role": "assistant", "content": " word" * 4}
    assert run["prompt_tokens"]["max"] > 3 * run["prompt_tokens"]["min"]


def test_a_tokenizer_counts_only_where_the_engine_does_not(programs, servers, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    url = openai_server(servers, lambda request: completion(request, usage=False))
    _, (unknown,) = bench(programs, url, "--requests", 2)
    _, (counted,) = bench(programs, url, "--requests", 2, "--tokenizer", tmp_path)
    assert (unknown["output_tokens_per_second"], unknown["tokens_counted_by"]) == (None, None)
    assert (counted["output_tokens"]["sum"], counted["tokens_counted_by"]) == (8, "tokenizer")


@pytest.mark.parametrize("processes", [1, 2])
def test_ctrl_c_keeps_what_was_measured_and_stops_the_profiler(programs, recorded, processes):
    url, posts = recorded
    options = ("--requests", 50_000, "--concurrency", 2, "--profile", "--processes", processes)
    running = programs.start(ENGINEWATCH, "bench", "--engine-url", url, "--json", *options)
    wait_for(lambda: len(posts) > 50)
    running.descendants()
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait() == 1
    result = json.loads(running.stdout)
    assert (result["interrupted"], 0 < result["runs"][0]["succeeded"] < 50_000) == (True, True)
    assert "/stop_profile" in [path for path, _ in posts]
    wait_for(lambda: not running.descendants())


def test_table_csv_html_and_the_engine_s_metrics(programs, servers, tmp_path):
    url = servers.simulated("vllm", model="<script>x").url
    names = ("csv", "html", "engine-metrics")
    files = [f"--{name}={tmp_path / name}" for name in names]
    done = programs.run(
        "bench", "--engine-url", url, "--concurrency", "1,2", "--requests", 2, *files
    )
    table, page, metrics = ((tmp_path / name).read_text() for name in names)
    rows = list(csv.DictReader(table.splitlines()))
    assert [(row["concurrency"], row["ttft.count"]) for row in rows] == [("1", "2"), ("2", "2")]
    assert ("Concurrency" in done.stdout, "vllm:num_requests_running 0" in metrics) == (True, True)
    assert ("&lt;script&gt;x" in page, "<script src" in page[:2000]) == (True, False)
    assert "Plotly.newPlot" in page


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--concurrency 1 --rate 2", "only one"),
        ("--concurrency 0", "above 0"),
        ("--concurrency 1.5", "whole numbers"),
        ("--rate nan", "above 0"),
        ("--warmup -1", "0 or above"),
        ("--per-gpu", "--gpus"),
        ("--top-p 2", "--top-p"),
        ("--trace absent.csv", "Cannot read absent.csv"),
        ("--csv absent/out.csv", "Cannot write"),
        ("--requests 100000000", "limit of 2,000,000"),
        ("--input-tokens 500000000", "limit of 10,000,000"),
        ("--concurrency 100000", "limit of 20,000"),
        ("--concurrency 9000 --gpus 8 --per-gpu", "limit of 20,000"),
        ("--rate 2 --turns 3", "--turns needs"),
    ],
)
def test_mistakes_are_reported_before_any_load(programs, options, words):
    done, _ = bench(programs, f"http://127.0.0.1:{free_port()}", *options.split())
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (2, True, 1)


def test_too_little_goodput_exits_1_and_the_set_up_is_recorded(programs, servers):
    url, options = servers.simulated("vllm").url, ("--requests", 2, "--min-goodput-ratio", 0.9)
    missed, (run,) = bench(programs, url, *options, "--slo-ttft", 0.001)
    assert (missed.returncode, run["goodput_ratio"], "0.00% of" in missed.stderr) == (1, 0, True)
    met, _ = bench(programs, url, *options, "--slo-ttft", 1000)
    result = json.loads(met.stdout)
    setup = result["setup"]
    assert (met.returncode, setup["backend"], setup["host"]) == (0, "vllm", socket.gethostname())
    assert (setup["options"]["slo_ttft"], result["time"] <= time.time()) == ("1000.0", True)
