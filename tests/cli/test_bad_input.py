"""Each mistake gets one line that names the cause, and the right exit status."""

import os
import random
import socket
import sqlite3

import pytest

from agent.cli.resources import listen
from agent.errors import UsageError
from agent.net.addresses import address_of
from agent.tail.followable import check_followable
from tests.support.logs import append, tgi_start
from tests.support.programs import free_port

RUN = "run --engine-url none --listen 127.0.0.1:0"
MISTAKES = [
    ("inspect missing.log", 2, "no such file: missing.log"),
    ("inspect folder", 2, "is a directory"),
    ("inspect loop.log", 2, "Cannot read loop.log"),
    ("inspect binary.log", 2, "binary"),
    ("inspect empty.log", 2, "empty"),
    ("inspect -", 2, "standard input is empty"),
    ("inspect other.log", 1, "name it with --backend"),
    ("inspect good.log --backend tritan", 2, "Choose one of auto, tgi"),
    ("inspect good.log --jsno", 2, "--json"),
    ("inspect", 2, "FILE"),
    ("watch", 2, "No such command"),
    (RUN, 2, "nothing to follow"),
    (f"{RUN} --all --log good.log", 2, "cannot be combined"),
    (f"{RUN} --all", 2, "describe one engine"),
    (f"{RUN} --pid 1", 2, "not a known engine"),
    (f"{RUN} --log good.log --window 14", 2, "between 15 and"),
    (f"{RUN} --log good.log --slo-error-ratio 5", 2, "0.05 for 5%"),
    (f"{RUN} --log good.log --canary 5", 2, "--engine-url none"),
    (f"{RUN} --log folder", 2, "is a directory"),
    (f"{RUN} --log loop.log", 2, "Cannot read"),
    (f"{RUN} --log good.log other.log", 2, "Repeat --log"),
    (f"{RUN} --log good.log --log -", 2, "must be the only --log"),
    (f"{RUN} -- no-such-engine", 2, "no such program"),
    (f"{RUN} --log good.log --interval 0", 2, "--interval"),
    (f"{RUN} --log good.log --interval nan", 2, "--interval"),
    (f"{RUN} --log good.log --budget soon", 2, "--budget"),
    (f"{RUN} --log good.log --calibrate always", 2, "'startup', 'idle', 'never'"),
    (f"{RUN} --log good.log --id a/b", 2, "--id"),
    (f"{RUN} --log good.log --label region", 2, "KEY=VALUE"),
    (f"{RUN} --log good.log --listen 9477", 2, "HOST:PORT"),
    (f"{RUN} --log good.log --control-url control:9470", 2, "must be a URL"),
    (f"{RUN} --log good.log --control-url http://me:s3cr3t@127.0.0.1:1", 2, "no password"),
    (f"{RUN} --log good.log --control-url http://127.0.0.1:1", 2, "needs a token"),
    (f"{RUN} --log good.log --state-dir good.log", 2, "--state-dir"),
    (f"{RUN} --config missing.toml", 2, "Cannot read missing.toml"),
    (f"{RUN} --config other.log", 2, "not valid TOML"),
    (f"{RUN} --config binary.log", 2, "UTF-8"),
    (f"{RUN} --config typo.toml", 2, "the key 'intervall' is unknown. Did you mean 'interval'?"),
    (f"{RUN} --config secret.toml", 2, "Set ENGINEWATCH_TOKEN"),
    (f"{RUN} --config value.toml --log good.log", 2, "--interval"),
    (f"{RUN} --config null.toml", 2, "null byte"),
    ("calibrate", 2, "--engine-url"),
    ("server --listen 127.0.0.1:0 --db binary.log", 2, "not a database"),
    ("server --listen 127.0.0.1:0 --db mysql://me:s3cr3t@db/x", 2, "SQLite"),
]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop.log").symlink_to("loop.log")
    (tmp_path / "binary.log").write_bytes(random.Random(0).randbytes(5000))
    append(tmp_path / "empty.log", [""])
    append(tmp_path / "other.log", ['192.0.2.1 - - "GET / HTTP/1.1" 200'])
    append(tmp_path / "good.log", tgi_start())
    append(tmp_path / "typo.toml", ["intervall = 1"])
    append(tmp_path / "secret.toml", ['token = "s3cr3t"'])
    append(tmp_path / "value.toml", ["interval = true"])
    append(tmp_path / "null.toml", [r'log = "a\u0000b"'])
    return tmp_path


def assert_one_message(done, exit_status, words):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (exit_status, "", 1), (
        done.stderr
    )
    assert words in done.stderr
    assert "s3cr3t" not in done.stderr


@pytest.mark.parametrize(
    ("command", "exit_status", "words"), MISTAKES, ids=[row[0] for row in MISTAKES]
)
def test_a_mistake(programs, files, command, exit_status, words):
    assert_one_message(programs.run(*command.split(), cwd=files), exit_status, words)


def test_a_file_that_we_may_not_read(files):
    (files / "good.log").chmod(0)
    own = os.geteuid()
    os.seteuid(own or 65534)  # root may read anything
    try:
        with pytest.raises(UsageError, match=r"Permission denied\. Give this user read"):
            check_followable([str(files / "good.log")])
    finally:
        os.seteuid(own)


@pytest.mark.parametrize("command", ["run --log good.log --engine-url none", "server", "demo"])
def test_a_named_port_in_use(programs, files, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = programs.run(*command.split(), "--listen", address_of(taken), cwd=files)
    assert_one_message(done, 1, "is in use")


def test_a_default_port_in_use_gives_way(caplog):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        listen(None, str(address_of(taken)), or_any_port=True) as listener,
    ):
        assert f"{address_of(listener)} takes its place" in caplog.text


def test_a_second_sidecar_on_one_state_folder_starts_no_engine(programs, files):
    first = programs.sidecar("--log", files / "good.log")
    first.until_health("ok")
    done = programs.run(*RUN.split(), "--state-dir", "state", "--", "touch", "started", cwd=files)
    assert_one_message(done, 1, "Another sidecar")
    assert not (files / "started").exists()


def test_state_from_a_newer_release_is_left_alone(programs, files):
    (files / "state").mkdir()
    with sqlite3.connect(files / "state" / "state.db") as connection:
        connection.execute("PRAGMA user_version = 99")
    before = (files / "state" / "state.db").read_bytes()
    done = programs.run(*RUN.split(), "--state-dir", "state", "--log", "good.log", cwd=files)
    assert_one_message(done, 1, "newer enginewatch")
    assert (files / "state" / "state.db").read_bytes() == before


def test_no_sidecar_to_ask(programs):
    done = programs.run("status", "--agent-url", f"http://127.0.0.1:{free_port()}")
    assert_one_message(done, 1, "No sidecar answers")


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"ENGINEWATCH_TOKEN_FILE": "missing"}, "ENGINEWATCH_TOKEN_FILE: Cannot read missing"),
        ({"ENGINEWATCH_TOKEN_FILE": "empty.log"}, "is empty"),
        ({"ENGINEWATCH_TOKEN": "s3cr3t\nmore"}, "one line"),
        ({"ENGINEWATCH_TOKEN": "s3cr3t", "ENGINEWATCH_ADMIN_TOKEN": "s3cr3t"}, "are the same"),
    ],
)
def test_a_bad_secret(programs, files, environment, words):
    done = programs.run("server", "--listen", "127.0.0.1:0", env=environment, cwd=files)
    assert_one_message(done, 2, words)
