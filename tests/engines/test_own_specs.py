"""`--engine-spec`, with a scripted server in place of the user's engine."""

import json
import sys
from pathlib import Path

import pytest
from aiohttp import web

from agent.errors import UsageError
from agent.own_engines import read_spec
from tests.support.logs import append
from tests.support.programs import free_port, wait_for

ENGINES_FOLDER = Path(__file__).parents[2] / "agent/engines"
MADE_UP = """
title = "Made Up"
health = { path = "/alive" }
server = { commands = ["made-up serve"], port = 7777 }

[metrics]
prefix = "madeup"
path = "/stats"
running = ["active"]
waiting = ["queued"]
tokens.output_tokens = ["tokens_total"]
histograms.e2e = ["latency_seconds"]
counters.finished = [{ name = "requests_total", label = "end", values = ["stop", "length"] }]
counters.failed = [{ name = "requests_total", label = "end", values = ["error"] }]
"""


def made_up_metrics(rounds):
    """In each round, five requests of 0.75 s succeed and one fails."""
    return f"""madeup_active 2
madeup_queued 3
madeup_tokens_total {100 * rounds}
madeup_requests_total{{end="stop"}} {4 * rounds}
madeup_requests_total{{end="length"}} {rounds}
madeup_requests_total{{end="error"}} {rounds}
madeup_latency_seconds_bucket{{le="0.5"}} 0
madeup_latency_seconds_bucket{{le="1.0"}} {5 * rounds}
madeup_latency_seconds_bucket{{le="+Inf"}} {5 * rounds}
madeup_latency_seconds_sum {3.75 * rounds}
"""


@pytest.fixture
def spec(tmp_path):
    (path := tmp_path / "made_up.toml").write_text(MADE_UP)
    return path


@pytest.mark.parametrize("has_log", [False, True])
def test_an_engine_known_only_by_its_metrics_is_one_file(programs, servers, spec, has_log):
    pages = {"/alive": 200, "/stats": made_up_metrics(0)}

    async def answer(request):
        page = pages.get(request.path, 404)
        return web.Response(text=page) if isinstance(page, str) else web.Response(status=page)

    append(log := programs.folder / "engine.log", ["Made Up is listening"])
    source = ("--log", log) if has_log else ()
    options = ("--engine-url", servers.scripted(answer), "--engine-spec", spec, *source)
    sidecar = programs.sidecar(*options, "--calibrate", "never")
    status = sidecar.until(lambda status: status["load"]["waiting"] == 3)
    assert status["backend"] == "made-up"
    assert status["load"]["running"] == 2

    pages["/stats"] = made_up_metrics(2)
    status = sidecar.until(lambda status: status["requests"]["finished"] == 10)
    assert status["requests"]["failed"] == 2
    assert status["requests"]["output_tokens"] == 200
    assert status["latency"]["e2e"]["count"] == 10
    assert 0.5 < status["latency"]["e2e"]["p50"] <= 1
    assert status["health"]["state"] != "unreachable"

    pages["/alive"] = 500
    sidecar.until_health("unreachable")


def test_a_saved_state_opens_without_the_file_that_it_was_made_with(programs, spec):
    append(log := programs.folder / "engine.log", ["INFO:     Started server process [71]"])
    sidecar = programs.sidecar("--log", log, "--engine-spec", spec)
    sidecar.until(lambda status: (status["backend"], status["starts"]) == ("made-up", 1))
    sidecar.stop()
    append(log, ['INFO:     192.0.2.10:41006 - "POST /v1/completions HTTP/1.1" 200 OK'])
    status = programs.sidecar("--log", log).until(lambda status: status["requests"]["finished"])
    assert status["backend"] == "openai"


def test_the_calibration_s_process_knows_the_engine(programs, servers, tmp_path):
    engine = servers.simulated("vllm")
    (spec := tmp_path / "fork.toml").write_text((ENGINES_FOLDER / "vllm/engine.toml").read_text())
    options = ("--log", engine.log_path, "--engine-url", engine.url, "--engine-spec", spec)
    status = programs.sidecar(*options).until(lambda status: status["requests"]["calibration"])
    assert status["backend"] == "fork"


def test_its_process_is_discovered(programs, spec, tmp_path):
    port = free_port()
    script = (
        f"import socket, time\nkept = socket.create_server(('127.0.0.1', {port}))\ntime.sleep(99)"
    )
    (tmp_path / "made-up").write_text(script)
    programs.start(sys.executable, tmp_path / "made-up", "serve", "--port", port)

    def listening():
        found = json.loads(programs.run("discover", "--engine-spec", spec, "--json").stdout)
        return [(engine["backend"], engine["url"]) for engine in found["engines"] if engine["url"]]

    assert wait_for(listening) == [("made-up", f"http://127.0.0.1:{port}")]


def test_several_engines_need_a_choice(programs, spec, tmp_path):
    (other := tmp_path / "other.toml").write_text(MADE_UP)
    done = programs.run("run", "--log", "-", "--engine-spec", spec, "--engine-spec", other)
    assert done.returncode == 2
    assert "Choose one of the engines with --backend: made-up, other." in done.stderr


def test_the_guide_s_example_is_valid(tmp_path):
    guide = (ENGINES_FOLDER.parents[1] / "docs/guides/engines.md").read_text()
    (path := tmp_path / "acme.toml").write_text(guide.split("```toml\n")[1].split("```")[0])
    assert read_spec(path).name == "acme"


@pytest.mark.parametrize("folder", ["triton", "rtp_llm", "llamacpp"])
def test_our_own_files_are_valid_files_of_the_user_s(folder):
    assert read_spec(ENGINES_FOLDER / folder / "engine.toml").name == folder.replace("_", "-")


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ('title = "Made Up"', "", "missing required field `title`"),
        ("running =", "runing =", r"unknown field `runing` - at `\$.metrics`"),
        ("7777", "77777", r"<= 65535 - at `\$.server.port`"),
        ('"/alive"', '"@elsewhere/alive"', r"at `\$.health.path`"),
        ('"queued"', '"que(ued"', r"at `\$.metrics.waiting\[0\]`"),
        ("histograms.e2e", "histograms.total", "Invalid enum value 'total'"),
        ("counters.failed", "counters.broken", "The counter `broken` is none of finished"),
        ("[metrics]", "[metrics", "line 6"),
        ("health =", "first_log_file = '('\nhealth =", "`first_log_file` is no regular expression"),
        ("health =", "name = 'A b'\nhealth =", r"at `\$.name`"),
        ("health =", "name = 'openai'\nhealth =", "Set `name` to another"),
        ("health =", "api = 'os:system'\nhealth =", "`api` must be left out"),
        ("health =", "embeds = ['nothing']\nhealth =", "`embeds` names nothing"),
        (MADE_UP, 'title = "Made Up"', "It needs `owners` or `metrics`"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_cause(tmp_path, right, wrong, complaint):
    path = tmp_path / "engine.toml"
    path.write_text(MADE_UP.replace(right, wrong))
    with pytest.raises(UsageError, match=f"{path} cannot be used: .*{complaint}"):
        read_spec(path)
