import pytest

from agent.reading import markers
from agent.reading.batch import Batch
from tests.support.logs import (
    each_golden_log,
    golden_lines,
    lines_of,
    named_backend,
    new_reader,
    status_of,
    tgi_record,
    tgi_start,
)


def marker(*words):
    return markers.marker(*words).decode().rstrip("\n")


LAUNCH = marker(markers.LAUNCH, "auto")


@each_golden_log
def test_no_error_counter_ever_falls(log):
    reader, before = new_reader(named_backend(log)), {}
    for line in lines_of(log.read_bytes()):
        reader.feed(Batch([line]))
        now = dict(reader.state.faults.settled)
        assert all(now.get(kind, 0) >= count for kind, count in before.items())
        before = now
    assert sum(reader.state.faults.totals.values()) - sum(before.values()) in (0, 1)


def test_a_new_start_clears_a_failure_and_keeps_its_count():
    status = status_of(golden_lines("tgi/report-v3.2-text-oom-warmup") + tgi_start())
    assert (status["phase"], status["failure"], status["errors"]) == ("ready", None, {"oom": 1})


@pytest.mark.parametrize(
    ("lines", "exit_status", "requested", "phase", "words"),
    [
        ([], 1, False, "failed", "exited with status 1"),
        (tgi_start(), 0, False, "failed", "exited with status 0"),
        (tgi_start(), -9, False, "failed", "SIGKILL"),
        (tgi_start(), -15, True, "stopped", None),
        ([*tgi_start(), tgi_record("signal received")], 0, False, "stopped", None),
        ([tgi_start()[0], tgi_record("Shutting down shards")], 1, False, "failed", "status 1"),
        (golden_lines("vllm/oom-at-load"), 1, False, "failed", "memory"),
        (golden_lines("vllm/oom-at-load"), 1, True, "failed", "memory"),
    ],
)
def test_an_exit_is_judged_with_the_log(lines, exit_status, requested, phase, words):
    status = status_of([LAUNCH, *lines, marker(markers.EXIT, exit_status, requested)])
    assert (status["phase"], status["starts"]) == (phase, 1)
    assert sum(status["errors"].values()) == (phase == "failed")
    assert words is None or words in status["failure"]["message"]


def test_a_marker_in_an_engine_s_own_log_is_just_a_line():
    assert status_of([*tgi_start(), marker(markers.EXIT, 1, False)])["phase"] == "ready"
