import gzip
import json
import os
import pty
import subprocess

import pytest

from tests.support.logs import CORPUS, append, tgi_start, tgi_success
from tests.support.programs import ENGINEWATCH

HEALTHY = CORPUS / "tgi/v3.3-json-healthy.log"


def test_a_person_sees_the_timeline_capacity_latency_and_errors(programs):
    screen = programs.run("inspect", HEALTHY).stdout
    for words in (
        "TGI",
        "weights",
        "ready after",
        "16,000 tokens",
        "27 finished",
        "p99",
        "2 overloaded",
    ):
        assert words in screen
    assert len(screen.splitlines()) <= 24


def test_a_person_sees_the_cause_and_what_to_try(programs):
    done = programs.run("inspect", CORPUS / "tgi/report-v3.2-text-oom-warmup.log")
    assert done.returncode == 0
    assert "CUDA out of memory" in done.stdout
    assert "Lower --max-batch-prefill-tokens" in done.stdout


@pytest.mark.parametrize(
    "encode",
    [
        gzip.compress,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\xef\xbb\xbf" + data.rstrip(),
    ],
    ids=["gzip", "utf-16", "a BOM and no last newline"],
)
def test_other_forms_read_as_the_clean_one(programs, tmp_path, encode):
    (tmp_path / "engine [1].log").write_bytes(encode(HEALTHY.read_bytes()))
    clean = programs.run("inspect", HEALTHY, "--json").stdout
    assert programs.run("inspect", tmp_path / "engine [1].log", "--json").stdout == clean


def test_a_glob_is_read_oldest_first_and_each_file_once(programs, tmp_path):
    starting, ready = tgi_start()
    append(tmp_path / "engine.log.1", [starting])
    append(tmp_path / "engine.log", [ready, tgi_success()])
    os.utime(tmp_path / "engine.log.1", (1, 1))
    done = programs.run("inspect", tmp_path / "engine.log*", tmp_path / "engine.log", "--json")
    status = json.loads(done.stdout)
    assert (status["phase"], status["requests"]["finished"]) == ("ready", 1)


def test_a_damaged_archive_gives_what_it_has_and_a_gap(programs, tmp_path):
    archive = gzip.compress(HEALTHY.read_bytes())
    (tmp_path / "engine.log.gz").write_bytes(archive[: len(archive) // 2])
    done = programs.run("inspect", tmp_path / "engine.log.gz", "--json")
    status = json.loads(done.stdout)
    assert (status["backend"], status["lines"]["gaps"], "damaged" in done.stderr) == (
        "tgi",
        1,
        True,
    )


def test_a_big_file_has_a_progress_bar_on_a_terminal_only(programs, tmp_path):
    append(tmp_path / "big.log", [*tgi_start(), *[tgi_success()] * 60_000])
    assert programs.run("inspect", tmp_path / "big.log", "--json").stderr == ""
    terminal, its_screen = pty.openpty()
    command = [ENGINEWATCH, "inspect", tmp_path / "big.log", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=its_screen, env={"TERM": "xterm"}
    ) as process:
        drawn = b""
        while b"Reading" not in drawn:
            drawn += os.read(terminal, 4096)
        assert json.load(process.stdout)["requests"]["finished"] == 60_000
