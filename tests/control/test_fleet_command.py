import json
import signal

import pytest
from msgspec.structs import replace

from tests.control.reports import (
    DEGRADED,
    FINDING,
    OOM,
    post_of,
    report,
    serving,
    traffic,
)
from tests.support.programs import (
    ADMIN_TOKEN,
    ENGINEWATCH,
    TOKEN,
    bearer,
    free_port,
    http,
    wait_for,
)

ADMIN = {"ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN}


@pytest.fixture
def database_name(tmp_path):
    return str(tmp_path / "server.db")


def test_the_terminal_shows_the_dashboard_s_verdicts(api, programs):
    idle = traffic(0, seconds=300)
    statuses = {
        "down": replace(OOM, model="[red]\x1b]0;title\x07"),
        "late": replace(DEGRADED, recent=traffic(2, 1.7, seconds=300)),
        "weak": serving(500, recent=idle),
        **dict.fromkeys("ab", serving(1000, recent=idle)),
    }
    api.post(*(report(worker=name, status=each, interval=600) for name, each in statuses.items()))
    text = programs.run("fleet", "--control-url", api.url, env=ADMIN).stdout
    for words in (
        "4 of 5 workers serving; 3 need action, 1 slow",
        "down oom: CUDA out of memory",
        "Try: Lower it.",
        FINDING.text,
        "weak gives 50% of its 2 twins",
        "1.7 s",
        "last 5 min",
        "[red]",
    ):
        assert words in text
    assert "\x1b" not in text
    document = json.loads(
        programs.run("fleet", "--control-url", api.url, "--json", env=ADMIN).stdout
    )
    assert [each["state"] for each in document["workers"]] == [
        "failed",
        "degraded",
        "slow",
        "ok",
        "ok",
    ]


@pytest.mark.parametrize(
    ("path", "token", "status", "words"),
    [
        ("", "", 2, "Set ENGINEWATCH_READ_TOKEN"),
        ("", "wrong", 1, "rejected the token"),
        ("/elsewhere", ADMIN_TOKEN, 1, "is not a control server"),
        (None, ADMIN_TOKEN, 1, "Cannot reach"),
    ],
)
def test_a_mistake_is_named(api, programs, path, token, status, words):
    url = f"http://127.0.0.1:{free_port()}" if path is None else api.url + path
    done = programs.run("fleet", "--control-url", url, env={"ENGINEWATCH_READ_TOKEN": token})
    assert done.returncode == status
    assert words in done.stderr
    assert done.stdout == ""


@pytest.mark.slow
def test_watching_follows_a_change_and_says_when_the_server_is_gone(programs):
    server = programs.server()
    watcher = programs.start(
        ENGINEWATCH, "fleet", "--control-url", server.url, "--watch", env=ADMIN
    )
    wait_for(lambda: "0 of 0 workers" in watcher.stdout)
    http.post(f"{server.url}/api/v1/reports", json=post_of(report()), headers=bearer(TOKEN))
    wait_for(lambda: "1 of 1 workers" in watcher.stdout)
    server.kill()
    wait_for(lambda: "Cannot reach" in watcher.stdout)
    watcher.process.send_signal(signal.SIGINT)
    assert watcher.process.wait() == 0
