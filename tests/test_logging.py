"""enginewatch's own messages."""

import logging
import os
import sys

from agent import logging_setup
from agent.reading.batch import Batch
from parsers.engines.tgi.parser import TgiParser
from tests.support.logs import append, new_reader, tgi_record, tgi_start
from tests.support.programs import PATIENCE, free_port, http, wait_for


def test_a_bug_in_a_parser_is_logged_once_and_without_the_line(caplog, monkeypatch):
    monkeypatch.setattr(TgiParser, "feed", lambda self, line, life: int(line))
    reader = new_reader("tgi")
    reader.feed(Batch([f"a s3cr3t prompt {number}" for number in range(3)]))
    (record,) = caplog.records
    text = logging_setup._Formatter().format(record)
    assert ("raised ValueError" in text, "reader.py:" in text) == (True, True)
    assert ("s3cr3t" in text, record.levelno) == (False, logging.ERROR)
    assert reader.state.lines.unreadable == 3


def test_a_blocked_standard_error_stops_nothing(programs, tmp_path):
    unread, full = os.pipe()
    os.set_blocking(full, False)
    os.write(full, bytes(2**20))
    os.set_blocking(full, True)
    append(log := tmp_path / "engine.log", tgi_start())
    address = f"127.0.0.1:{free_port()}"
    sidecar = programs.sidecar("--log", log, "--listen", address, stderr=full)
    wait_for(lambda: http.get(f"http://{address}/readyz", timeout=PATIENCE).ok)
    append(log, [tgi_record("Shard 0 crashed", "ERROR", target="text_generation_launcher")])
    wait_for(lambda: not http.get(f"http://{address}/readyz", timeout=PATIENCE).ok)
    assert sidecar.stop() == 0
    os.close(unread), os.close(full)


def test_dropped_messages_are_counted(programs):
    script = """
import logging, sys, time
from agent import logging_setup
logging_setup.configure(blocking=False)
for number in range(50_000):
    logging.warning("message %d", number)
print("done", flush=True)
sys.stdin.read()
while True:
    logging.warning("later")
    time.sleep(0.01)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), -1)
    process = programs.start(sys.executable, "-c", script, **pipes).process
    assert process.stdout.readline() == b"done\n"
    process.stdin.close()
    assert any(b"messages were dropped here" in line for line in process.stderr)
