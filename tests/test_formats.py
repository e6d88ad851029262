"""What a release stored must open whole. The files in formats/ are never edited, only added to.

They come from a real sidecar and server beside a simulated engine that was calibrated and then failed.
"""

import shutil
import sqlite3
from pathlib import Path

from agent.control.store import Store
from tests.support.logs import append, tgi_start, tgi_success

FORMATS = Path(__file__).with_name("formats")


def restore(dump, database, log=""):
    database.parent.mkdir(exist_ok=True)
    connection = sqlite3.connect(database)
    connection.executescript((FORMATS / dump).read_text().replace("/var/log/engine.log", str(log)))
    connection.close()


def test_state_of_format_1(programs, tmp_path):
    log, server = shutil.copy(FORMATS / "state-1.log", tmp_path / "engine.log"), programs.server()
    restore("state-1.sql", tmp_path / "state/state.db", log)
    sidecar = programs.sidecar("--log", log, "--control-url", server.url)
    assert sidecar.until_health("failed")["failure"]["kind"] == "oom"
    append(log, [*tgi_start(), tgi_success(tokens=1)])
    status = server.until("sim-box", lambda status: status["phase"] == "ready")
    assert status["requests"] == {
        "finished": 7,
        "prompt_tokens": None,
        "output_tokens": 21,
        "calibration": 6,
    }
    assert (status["errors"], status["lines"]["gaps"], status["latency"]["e2e"]["count"]) == (
        {"oom": 1},
        0,
        7,
    )
    assert status["calibration"]["sustained"]["output_tokens_per_second"] == 136.893
    assert "dropped" not in sidecar.stderr


def test_a_server_s_database_of_revision_0001(tmp_path):
    restore("server-0001.sql", tmp_path / "server.db")
    store = Store(tmp_path / "server.db")
    (worker,) = store.workers(0)
    assert (worker.id, worker.status.requests.finished, worker.status.failure.kind) == (
        "sim-box",
        6,
        "oom",
    )
    assert worker.status.calibration.sustained.output_tokens_per_second == 136.893
    assert [incident.kind for incident in store.incidents("sim-box", 9)] == ["oom"]
    assert store.history("sim-box", 9)[-1].phase == "failed"
