import json

import pytest

from agent import __version__
from agent.cli.main import COMMANDS, load_command
from tests.support.logs import append, tgi_start
from tests.support.programs import TOKEN, free_port

pytestmark = pytest.mark.slow


def doctor(programs, *options, token=TOKEN):
    done = programs.run("doctor", "--json", *options, env={"ENGINEWATCH_TOKEN": token})
    checkup = json.loads(done.stdout)
    return done, {check["name"]: check for check in checkup["checks"]}, checkup["would_send"]


def test_a_sound_set_up_is_left_untouched_and_sends_what_was_shown(programs, servers, tmp_path):
    server, engine = programs.server(), servers.simulated("tgi")
    options = (
        "--log",
        engine.log_path,
        "--id",
        "gpu-1",
        "--label",
        "a=b",
        "--control-url",
        server.url,
    )
    done, checks, (post,) = doctor(programs, *options, "--state-dir", tmp_path / "state")
    assert (done.returncode, TOKEN in done.stdout) == (0, False)
    assert [checks[name]["result"] for name in ("logs", "engine", "api", "server")] == ["ok"] * 4
    assert (server.get("/api/v1/workers").json()["workers"], engine.most_open) == ([], 0)
    assert not (tmp_path / "state").exists()

    programs.sidecar(*options, "--calibrate", "never", env={"ENGINEWATCH_ENGINE_URL": ""})
    sent = server.until("gpu-1", lambda status: status["health"]["state"] == "ok")
    shown = post["body"]["reports"][0]["status"]
    # These come from collectors, which either program may not have heard from yet.
    moving = dict.fromkeys(("host", "process", "gpus", "engine_url"))
    assert (post["url"], shown | moving) == (f"{server.url}/api/v1/reports", sent | moving)
    assert (
        "accepts the token"
        in programs.run("doctor", *options, env={"ENGINEWATCH_TOKEN": TOKEN}).stdout
    )


@pytest.mark.parametrize(
    ("lines", "token", "name", "words"),
    [
        (None, TOKEN, "logs", "engine.log"),
        (["just some text"], TOKEN, "engine", "--backend"),
        (tgi_start(), TOKEN, "api", "connection refused"),
        (tgi_start(), "wrong", "server", "rejected the token"),
    ],
)
def test_each_fault_is_named(programs, tmp_path, lines, token, name, words):
    if lines:
        append(tmp_path / "engine.log", lines)
    urls = (
        "--engine-url",
        f"http://127.0.0.1:{free_port()}",
        "--control-url",
        programs.server().url,
    )
    done, checks, _ = doctor(programs, "--log", tmp_path / "engine.log", *urls, token=token)
    assert (done.returncode, checks[name]["result"]) == (1, "failed")
    assert words in checks[name]["detail"]


def test_it_starts_no_engine(programs, tmp_path):
    done, checks, _ = doctor(programs, "--", "touch", tmp_path / "started")
    assert (done.returncode, checks["logs"]["result"], (tmp_path / "started").exists()) == (
        0,
        "skipped",
        False,
    )


def test_every_name_is_set_apart_from_its_detail(programs, tmp_path):
    append(log := tmp_path / "engine.log", tgi_start())
    lines = programs.run("doctor", "--log", log, "--engine-url", "none").stdout.splitlines()
    names = [line.split()[1] for line in lines[:6]]
    assert names == ["logs", "engine", "api", "coverage", "server", "gpus"]


def test_version_completion_and_examples(programs):
    assert programs.run("--version").stdout == f"enginewatch {__version__}\n"
    asking = {
        "_ENGINEWATCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "enginewatch run --jou",
        "COMP_CWORD": "2",
    }
    assert programs.run(env=asking).stdout.split() == ["--journal"]
    assert "complete " in programs.run(env={"_ENGINEWATCH_COMPLETE": "source_bash"}).stdout
    for name in COMMANDS:
        assert f"enginewatch {name}" in load_command(name).help.partition("Example:")[2]
