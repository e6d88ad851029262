"""`run --journal`, through the real journalctl, on a journal that the test writes."""

import itertools
import os
import shutil
import subprocess
import time

import pytest

from agent.tail import journal as tail_journal
from tests.support.logs import tgi_record, tgi_start, tgi_success
from tests.support.programs import outside_program, wait_for

pytestmark = pytest.mark.slow

UNIT = "engine.service"
_MACHINE_ID = tail_journal.MACHINE_ID_FILE
ORIGIN = {
    "_BOOT_ID": "1" * 32,
    "_MACHINE_ID": (_MACHINE_ID.exists() and _MACHINE_ID.read_text().strip()) or "1" * 32,
}


class Journal:
    def __init__(self, programs):
        self._writer = outside_program("systemd-journal-remote", "JOURNAL_REMOTE", "install it")
        self._programs, self._numbers = programs, itertools.count(1)
        self.folder, shim = programs.folder / "journal", programs.folder / "bin/journalctl"
        self.folder.mkdir()
        shim.parent.mkdir()
        shim.write_text(f'#!/bin/sh\nexec {shutil.which("journalctl")} -D {self.folder} "$@"\n')
        shim.chmod(0o755)
        self.environment = {"PATH": f"{shim.parent}:{os.environ['PATH']}"}

    def write(self, lines, file="first", **fields):
        fields = fields or {"_SYSTEMD_UNIT": UNIT, "_PID": 812}
        export = b""
        for line in lines:
            stamps = {
                "__REALTIME_TIMESTAMP": time.time_ns() // 1000,
                "__MONOTONIC_TIMESTAMP": next(self._numbers),
            }
            header = "".join(f"{k}={v}\n" for k, v in {**stamps, **ORIGIN, **fields}.items())
            text = line.encode()
            export += b"%sMESSAGE\n%s%s\n\n" % (
                header.encode(),
                len(text).to_bytes(8, "little"),
                text,
            )
        output = f"--output={self.folder}/{file}.journal"
        subprocess.run([self._writer, output, "-"], input=export, check=True, capture_output=True)

    def systemd_says(self, message):
        self.write([message], UNIT=UNIT, _PID=1, _UID=0, _SYSTEMD_CGROUP="/init.scope")

    def sidecar(self):
        return self._programs.sidecar("--journal", UNIT, env=self.environment)


@pytest.fixture
def journal(programs):
    journal = Journal(programs)
    journal.write(tgi_start())
    return journal


def finished(count):
    return lambda status: status["requests"]["finished"] == count


def test_it_follows_one_unit_and_goes_on_from_its_cursor(journal):
    journal.write([tgi_success()] * 30)
    journal.write([tgi_success()], _SYSTEMD_UNIT="other.service", _PID=9)
    first = journal.sidecar()
    first.until(finished(30))
    long = tgi_success()[:-1] + f', "padding": "{"x" * 9000}"}}'
    journal.write([long[:5000]], _SYSTEMD_UNIT=UNIT, _LINE_BREAK="line-max")
    journal.write([long[5000:]])
    first.until(finished(31))
    first.kill()
    journal.write([tgi_success()] * 4)
    status = journal.sidecar().until(finished(35))
    assert (status["starts"], status["lines"]["gaps"], status["lines"]["unreadable"]) == (1, 0, 0)


def test_the_end_of_the_last_boot_is_read_after_a_reboot(programs, monkeypatch, tmp_path):
    journal, ours = Journal(programs), {"_SYSTEMD_UNIT": UNIT, "_MACHINE_ID": "a" * 32}
    (tmp_path / "machine-id").write_text("a" * 32)
    (tmp_path / ("a" * 32)).mkdir()
    monkeypatch.setattr(tail_journal, "MACHINE_ID_FILE", tmp_path / "machine-id")
    monkeypatch.setattr(tail_journal, "STORED_JOURNALS", tmp_path)
    monkeypatch.setenv("PATH", journal.environment["PATH"])

    def read_until(last, cursor):
        source, batches = tail_journal.Journal(UNIT, cursor, lambda: None), []
        try:
            wait_for(lambda: batches.append(source.poll()) or last in batches[-1].lines)
        finally:
            source.close()
        lines = [line for batch in batches for line in batch.lines]
        return lines, sum(batch.gaps for batch in batches), source.save().cursor

    journal.write(["read"], **ours)
    *_, cursor = read_until("read", None)
    journal.write(["unread"], **ours)
    journal.write(["remote"], "remote", **ours | {"_MACHINE_ID": "b" * 32, "_BOOT_ID": "3" * 32})
    journal.write(["rebooted"], "second", **ours, _BOOT_ID="2" * 32)
    assert read_until("rebooted", cursor)[:2] == (["unread", "rebooted"], 0)


def test_entries_that_were_vacuumed_unread_are_a_gap(journal):
    first = journal.sidecar()
    first.until_health("ok")
    first.stop()
    (journal.folder / "first.journal").unlink()
    journal.write([tgi_success()], file="second")
    assert journal.sidecar().until(finished(1))["lines"]["gaps"] == 1


def test_systemd_tells_how_the_engine_ended_and_the_engine_cannot_pretend_to(journal):
    killed = f"{UNIT}: Main process exited, code=killed, status=9/KILL"
    journal.write([killed, "\x1eenginewatch exit 1 False", tgi_success()])
    sidecar = journal.sidecar()
    assert sidecar.until(finished(1))["phase"] == "ready"
    journal.systemd_says(killed)
    assert "SIGKILL" in sidecar.until_health("failed")["failure"]["message"]
    journal.write(tgi_start())
    sidecar.until_health("ok")
    journal.systemd_says(f"Stopping {UNIT} - An engine...")
    assert sidecar.until_health("stopped")["errors"] == {"crash": 1}


def test_a_unit_without_entries_is_waited_for(programs):
    journal = Journal(programs)
    journal.write(["other"], _SYSTEMD_UNIT="other.service")
    sidecar = journal.sidecar()
    sidecar.says(f"Waiting for {UNIT}")
    journal.write([*tgi_start(), tgi_record("Warming up model")])
    assert sidecar.until_health("ok")["warnings"] == []


def test_a_container_s_journal(journal, programs):
    lines = [f"{line}\n" for line in (*tgi_start(), tgi_success())]
    journal.write(lines, CONTAINER_NAME="chat", _PID=900)
    journal.write(lines, CONTAINER_NAME="another", _PID=901)
    sidecar = programs.sidecar("--journal", "CONTAINER_NAME=chat", env=journal.environment)
    status = sidecar.until_health("ok")
    assert status["requests"]["finished"] == 1
    assert status["lines"]["read"] == 3
