"""The list of engines, and what shared code may know of them."""

import ast
import re
import shutil
from pathlib import Path

import pytest
from aiohttp import web

from agent.engines.catalog import ENGINES, detect_command
from agent.engines.spec import read_spec
from agent.errors import UsageError
from tests.support.engines import serving

ROOT = Path(__file__).parents[2]
FOLDERS = {name.replace("-", "_") for name in ENGINES}
# Where an engine's name is data.
MAY_NAME_ENGINES = (
    "agent/engines/catalog.py",
    # The simulated engines.
    "agent/demo/",
    # The vast protocol defines its messages and its ports by the value of BACKEND.
    "agent/sidecar/sinks/vast/messages.py",
    "agent/cli/options/vast.py",
)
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


def test_an_engine_known_only_by_its_metrics_is_one_file_and_one_row(programs, servers, tmp_path):
    engines = shutil.copytree(ROOT / "agent", tmp_path / "copy/agent") / "engines"
    (engines / "made_up").mkdir()
    (engines / "made_up/engine.toml").write_text(MADE_UP)
    catalog = engines / "catalog.py"
    catalog.write_text(
        catalog.read_text().replace("    OPENAI,\n", '    "made-up",\n    OPENAI,\n')
    )
    pages = {"/alive": 200, "/stats": made_up_metrics(0)}

    async def answer(request):
        page = pages.get(request.path, 404)
        return web.Response(text=page) if isinstance(page, str) else web.Response(status=page)

    environment = {"PYTHONPATH": str(tmp_path / "copy")}
    options = ("--engine-url", servers.scripted(answer))
    sidecar = programs.sidecar(*options, env=environment, cwd=tmp_path)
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
        (MADE_UP, 'title = "Made Up"', "It needs `owners` or `metrics`"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_cause(tmp_path, right, wrong, complaint):
    path = tmp_path / "engine.toml"
    path.write_text(MADE_UP.replace(right, wrong))
    with pytest.raises(UsageError, match=f"{path} cannot be used: .*{complaint}"):
        read_spec("made-up", path)


def test_every_folder_is_in_the_list():
    assert {path.parent.name for path in ROOT.glob("agent/engines/*/engine.toml")} == FOLDERS


@pytest.mark.parametrize("name", ENGINES)
def test_a_spec_agrees_with_its_code(name):
    spec = ENGINES[name]
    assert spec.makes_images == spec.routes[0].makes_images
    assert set(spec.embeds) <= ENGINES.keys()


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ("/usr/bin/vllm serve a/b", "vllm"),
        ("python3 -m sglang.launch_server", "sglang"),
        ("python -m maga_transformer.start_server", "rtp-llm"),
        ("llama serve", "llamacpp"),
        ("python server.py", None),
        ("server", None),
    ],
)
def test_a_command_names_its_engine(command, engine):
    assert detect_command(command.split()) == engine


def test_shared_code_names_no_engine():
    found = []
    for path in ROOT.glob("agent/**/*.py"):
        place = path.relative_to(ROOT)
        is_own = place.parts[1] == "engines" and place.parts[2] in FOLDERS
        if is_own or str(place).startswith(MAY_NAME_ENGINES):
            continue
        found += [
            f"{place}:{node.lineno} names {node.value}. Add a trait to EngineSpec instead."
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Constant) and node.value in ENGINES
        ]
    assert found == []


def engines_imported_by(sidecar):
    """Python lists each module that it loads when PYTHONVERBOSE is set."""
    sidecar.until(lambda status: status["phase"] == "ready")
    imported = re.findall(r"import '(?:agent|parsers)\.engines\.(\w+)", sidecar.stderr)
    sidecar.stop()
    return set(imported) & FOLDERS


def test_a_sidecar_imports_only_the_engine_that_is_named_or_saved(programs, servers):
    engine = servers.simulated("tgi")
    options = ("--log", engine.log_path, "--engine-url", engine.url, "--calibrate", "never")
    verbose = {"PYTHONVERBOSE": "1"}
    assert engines_imported_by(programs.sidecar(*options, "--backend", "tgi", env=verbose)) == {
        "tgi"
    }
    assert engines_imported_by(programs.sidecar(*options, env=verbose)) == {"tgi"}


@pytest.mark.slow
def test_a_sidecar_imports_only_the_engine_that_its_command_starts(programs, tmp_path):
    (tmp_path / "lines").write_text("".join(f"{line}\n" for line in serving("vllm")))
    program = tmp_path / "vllm"
    program.write_text(f"#!/bin/sh\ncat {tmp_path / 'lines'}\nexec sleep 60\n")
    program.chmod(0o755)
    sidecar = programs.sidecar("--", program, env={"PYTHONVERBOSE": "1"})
    assert engines_imported_by(sidecar) == {"vllm"}
