import json
import os
import pty
import re

import pytest

from tests.support.logs import append, tgi_start
from tests.support.programs import ENGINEWATCH, TOKEN, bearer, http

pytestmark = pytest.mark.slow

CONFIG = 'log = "engine.log"\r\nid = "from-file"\r\nstuck_after = 9\rcalibrate = "Never"\nbackend = "TGI"\n[label]\r\nrack = 4\r\n'


@pytest.mark.parametrize(
    ("encoding", "environment", "flags", "name"),
    [
        ("utf-8-sig", {}, (), "from-file"),
        ("utf-16", {"ENGINEWATCH_ID": "from-env"}, (), "from-env"),
        ("utf-8", {"ENGINEWATCH_ID": "from-env"}, ("--id", "from-flag"), "from-flag"),
    ],
)
def test_flags_win_then_the_environment_then_the_file(
    programs, tmp_path, encoding, environment, flags, name
):
    append(tmp_path / "engine.log", tgi_start())
    (tmp_path / "sidecar.toml").write_bytes(CONFIG.encode(encoding))
    sidecar = programs.sidecar("--config", "sidecar.toml", *flags, env=environment, cwd=tmp_path)
    status = sidecar.until_health("ok")
    assert (status["id"], status["labels"]) == (name, {"rack": "4"})


def test_a_token_from_a_file_and_a_log_from_the_environment(programs, tmp_path):
    append(tmp_path / "an engine.log", tgi_start())
    append(tmp_path / "token", [TOKEN])
    server = programs.server()
    environment = {
        "ENGINEWATCH_TOKEN": "",
        "ENGINEWATCH_TOKEN_FILE": str(tmp_path / "token"),
        "ENGINEWATCH_LOG": str(tmp_path / "an engine.log"),
        "ENGINEWATCH_CONTROL_URL": server.url,
        "ENGINEWATCH_STATE_DIR": "",
    }
    programs.sidecar("--id", "gpu-1", env=environment)
    server.until("gpu-1", lambda status: status["phase"] == "ready")
    assert (tmp_path / "xdg/enginewatch/gpu-1/state.db").exists()


def test_a_server_without_tokens_makes_them_and_keeps_them_out_of_its_log(programs, tmp_path):
    printed = []
    for _ in range(2):
        server = programs.server(env={})
        report = server.generated_report_token
        admin = server.generated_admin_token
        assert report not in server.stderr
        assert admin not in server.stderr
        posted = http.post(
            f"{server.url}/api/v1/reports", json={"reports": []}, headers=bearer(report)
        )
        assert (posted.ok, server.get("/api/v1/workers", admin).ok) == (True, True)
        assert server.stop() == 0
        printed.append((report, admin))
    assert printed[0] == printed[1]
    for name in ("server.db", "server.db.admin-token", "server.db.report-token"):
        assert (tmp_path / name).stat().st_mode & 0o077 == 0


def test_a_terminal_is_shown_the_sign_in_link(programs, tmp_path):
    screen, terminal = pty.openpty()
    options = ("--listen", "127.0.0.1:0", "--db", tmp_path / "server.db")
    programs.start(ENGINEWATCH, "server", *options, stderr=terminal)
    shown = b""
    while b"enginewatch run" not in shown:
        shown += os.read(screen, 4096)
    link = re.search(r"http\S+\?token=\S+", shown.decode())[0]
    assert http.get(link, allow_redirects=False).cookies
    assert re.search(r"ENGINEWATCH_TOKEN=[\w-]{20,}", shown.decode())
    os.close(screen)
    os.close(terminal)


def test_a_second_server_on_one_sqlite_file_is_refused(programs, tmp_path):
    programs.server().says("dashboard at")
    (alias := tmp_path / "alias.db").symlink_to(tmp_path / "server.db")
    second = programs.run("server", "--listen", "127.0.0.1:0", "--db", alias)
    assert second.returncode == 1
    assert "Another server is already using" in second.stderr


def test_tokens_that_the_user_set_are_not_printed(programs):
    server = programs.server()
    server.says("Add a worker")
    assert "for-tests" not in server.stderr


def test_status_shows_every_sidecar_on_this_machine(programs, tmp_path):
    append(log := tmp_path / "engine.log", tgi_start())
    for name in ("first", "second"):
        options = ("--log", log, "--id", name, "--state-dir", tmp_path / name)
        programs.sidecar(*options).until_health("ok")
    shown = json.loads(programs.run("status", "--json").stdout)
    assert [worker["id"] for worker in shown["workers"]] == ["first", "second"]


def test_plain_options_of_run_are_read_without_pydantic(programs):
    options = ("--log", "-", "--engine-url", "none", "--calibrate", "never")
    done = programs.run(
        "run", *options, "--listen", "127.0.0.1:0", input="", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE)
    assert done.returncode == 0
    assert imported.count("typer") == 1, "The sidecar itself must not import it."
    assert "pydantic" not in imported
