"""Trouble that began before the sidecar's start keeps its age."""

import os
import time
from datetime import UTC, datetime

import pytest

from tests.support.logs import append, tgi_record, tgi_start


def dated(line, age):
    moment = datetime.fromtimestamp(time.time() - age, UTC)
    return f'{{"timestamp": "{moment:%Y-%m-%dT%H:%M:%S.%fZ}", {line.partition(", ")[2]}'


def test_a_start_that_the_log_shows_to_be_old_is_stuck_at_once(programs, tmp_path):
    moment = datetime.fromtimestamp(time.time() - 1500, UTC)
    banner = f"INFO {moment:%m-%d %H:%M:%S} [api.py:1] vLLM API server version 0.10.2"
    append(tmp_path / "engine.log", [banner])
    status = programs.sidecar("--log", tmp_path / "engine.log").until_health("stuck")
    assert status["health_since"] == pytest.approx(moment.timestamp(), abs=2)


def test_a_start_without_dates_is_as_old_as_its_file(programs, tmp_path):
    append(log := tmp_path / "engine.log", ["build_info: b8901-1a2b3c4d5"])
    os.utime(log, (written := time.time() - 1500, written))
    status = programs.sidecar("--log", log).until_health("stuck")
    assert status["health_since"] == pytest.approx(written, abs=2)


def test_a_fault_has_the_date_of_its_line(programs, tmp_path):
    began, crash = time.time(), tgi_record("Shard 0 crashed", "ERROR")
    lines = [*(dated(line, 100_000) for line in tgi_start()), dated(crash, 93_600)]
    append(tmp_path / "engine.log", lines)
    status = programs.sidecar("--log", tmp_path / "engine.log").until_health("failed")
    assert status["health_since"] == pytest.approx(began - 93_600, abs=2)
