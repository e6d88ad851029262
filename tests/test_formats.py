"""What a release stored must open whole. The files in formats/ are never edited, only added to.

They come from a real sidecar and server beside a simulated engine that was calibrated and then failed.
Those in state-1-engines/ and parser-state-2/ come from a real sidecar that had read part of a
golden log.
"""

import json
import re
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from agent.control.alerting import alerts, outbox
from agent.control.storage import commands, history, silences, tokens, workers
from agent.control.storage.database import open_database
from agent.control.surveyor import Surveyor
from agent.sidecar.state.checkpoint import StateFile
from tests.support.logs import CORPUS, append, lines_of, status_of, tgi_start, tgi_success

FORMATS = Path(__file__).with_name("formats")


def restore(dump, database, log=""):
    database.parent.mkdir(exist_ok=True)
    connection = sqlite3.connect(database)
    script = (FORMATS / dump).read_text()
    if log:  # it stands in for the file that the sidecar was reading
        identity = f'"device":{log.stat().st_dev},"inode":{log.stat().st_ino}'
        script = re.sub(r'"device":\d+,"inode":\d+', identity, script)
    connection.executescript(script.replace("/var/log/engine.log", str(log)))
    connection.close()


def model_latency(connection):
    surveyor = Surveyor()
    surveyor.merge_latencies(connection, surveyor.take(connection, 0))
    (latencies,) = surveyor.latencies.values()
    return latencies["e2e"]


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
        "embeddings": None,
        "arrivals": 7,
        "failed": 0,
        "abandoned": None,
        "cancelled": 0,
        "invalid": 0,
        "open": None,
    }
    assert status["errors"] == {"oom": 1}
    assert status["lines"]["gaps"] == 0
    assert status["latency"]["e2e"]["count"] == 7
    assert status["calibration"]["sustained"]["output_tokens_per_second"] == 136.893
    assert "dropped" not in sidecar.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "dump", sorted(FORMATS.glob("*/*.sql")), ids=lambda dump: f"{dump.parent.name}/{dump.stem}"
)
def test_each_engine_s_state_goes_on_as_if_the_log_were_read_whole(programs, tmp_path, dump):
    golden = CORPUS / re.search(r"corpus/(\S+)", dump.read_text())[1]
    log = shutil.copy(golden, tmp_path / "engine.log")
    restore(dump, tmp_path / "state/state.db", log)
    whole = status_of(lines_of(golden.read_bytes()))
    sidecar = programs.sidecar("--log", log)
    status = sidecar.until(lambda status: status["lines"]["read"] >= whole["lines"]["read"])
    for stage in whole["startup"]["stages"]:
        # The release began an Ollama load two lines, or a few milliseconds, later.
        stage["seconds"] = stage["seconds"] and pytest.approx(stage["seconds"], abs=0.005)
    same = (
        "backend",
        "model",
        "phase",
        "starts",
        "startup",
        "capacity",
        "latency",
        "errors",
        "lines",
    )
    assert {key: status[key] for key in same} == {key: whole[key] for key in same}
    for total in ("finished", "prompt_tokens", "output_tokens"):
        assert status["requests"][total] == whole["requests"][total]
    assert status["id"] == "sample"
    assert "dropped" not in sidecar.stderr


def test_a_state_with_a_baseline_and_a_traffic_model(tmp_path):
    restore("state-1-with-traffic.sql", tmp_path / "state.db")
    stored = StateFile(tmp_path).load()
    checkpoint = stored.checkpoint
    requests = checkpoint.engine.requests
    assert requests.finished == 357
    assert requests.output_tokens == 10113
    assert requests.calibration == 74
    (body,) = (
        sqlite3.connect(tmp_path / "state.db").execute("SELECT body FROM checkpoint").fetchone()
    )
    written = json.loads(body)
    assert checkpoint.baseline.traffic.finished == written["baseline"]["newer"]["finished"] > 0
    assert (
        msgspec.json.decode(msgspec.json.encode(checkpoint.traffic_fit)) == written["traffic_fit"]
    )
    assert len(stored.calibrations) == 1


def test_a_state_with_traffic_goes_on(programs, tmp_path):
    log = shutil.copy(FORMATS / "state-1-with-traffic.log", tmp_path / "engine.log")
    restore("state-1-with-traffic.sql", tmp_path / "state/state.db", log)
    sidecar = programs.sidecar("--log", log)
    status = sidecar.until_health("failed")
    assert status["requests"]["finished"] == 357
    assert status["failure"]["kind"] == "oom"
    assert status["calibration"]["sustained"]["output_tokens_per_second"] == 1103.78
    assert "dropped" not in sidecar.stderr


def test_saved_results_of_release_0_1_0(programs):
    calibration, bench, status = (
        str(FORMATS / f"{name}-0.1.0.json") for name in ("calibrate", "bench", "status")
    )
    workload = ("--input-tokens", 200, "--output-tokens", 50, "--rate", 100)
    for saved, rate in ((calibration, 13.68), (status, 22.92)):
        planned = json.loads(programs.run("plan", saved, *workload, "--json").stdout)
        assert planned["requests_per_second_per_worker"] == rate
    for saved in (calibration, bench):
        assert "No regression" in programs.run("compare", saved, saved).stdout


def test_a_server_s_database_of_revision_0005(tmp_path):
    restore("server-0005.sql", tmp_path / "server.db")
    with open_database(str(tmp_path / "server.db")).begin() as connection:
        (view,) = workers.fleet(connection, 0).values()
        (worker,) = workers.load_full(connection, [view])
        assert worker.status.requests.finished == 357
        assert worker.status.failure.kind == "oom"
        assert view.calibration.rate == 1103.78
        assert [each.kind for each in history.incidents_of(connection, "sim-box", 9)] == ["oom"]
        (alert,) = alerts.listed(connection)
        assert alert.trouble.kind == "oom"
        assert alert.notified is True
        webhook, due = connection.exec_driver_sql("SELECT webhook, due FROM deliveries").one()
        assert outbox.claim(connection, webhook, due).notice.groups[0].workers == ["sim-box"]


def test_a_server_s_database_of_revision_0001(programs, tmp_path):
    restore("server-0001.sql", tmp_path / "server.db")
    server = programs.server("--history-days", 100_000)
    (worker,) = server.get("/api/v1/workers").json()["workers"]
    status = worker["status"]
    assert worker["id"] == "sim-box"
    assert status["requests"]["finished"] == 6
    assert status["failure"]["kind"] == "oom"
    assert status["calibration"]["sustained"]["output_tokens_per_second"] == 136.893
    assert server.get("/api/v1/workers/sim-box/history").json()["history"][-1]["phase"] == "failed"
    assert server.get("/api/v1/models").json()["models"][0]["workers"] == 1
    assert "out of memory" in server.get("/workers/sim-box").text


def test_the_incidents_and_histograms_of_revision_0001(tmp_path):
    """Without a server, which would drop incidents once they are 90 days old."""
    restore("server-0001.sql", tmp_path / "server.db")
    with open_database(str(tmp_path / "server.db")).connect() as connection:
        assert [each.kind for each in history.incidents_of(connection, "sim-box", 9)] == ["oom"]
        assert model_latency(connection).count == 6


def test_a_server_s_database_of_revision_0002(tmp_path):
    restore("server-0002.sql", tmp_path / "server.db")
    with open_database(str(tmp_path / "server.db")).begin() as connection:
        (view,) = workers.fleet(connection, 0).values()
        (worker,) = workers.load_full(connection, [view])
        assert model_latency(connection).count == worker.status.requests.finished > 0
        assert view.calibration.rate == worker.status.calibration.sustained.output_tokens_per_second
        assert len(worker.status.calibration.runs) == 1
        assert worker.recalibration_pending is True
        assert "calibration" in [
            event.kind for event in history.timeline(connection, "sim-box", 99)
        ]
        assert history.points(connection, "sim-box", 9)[-1].phase == "failed"
        assert [(each.trouble.kind, each.notified) for each in alerts.listed(connection)] == [
            ("oom", True)
        ]
        webhook, due = connection.exec_driver_sql("SELECT webhook, due FROM deliveries").one()
        assert outbox.claim(connection, webhook, due).notice.groups[0].workers == ["sim-box"]
        assert [each.worker for each in tokens.listed(connection)] == ["sim-box"]
        assert [each.match for each in silences.active(connection, 0)] == ["other-*"]
        assert commands.is_calibration_paused(connection)
