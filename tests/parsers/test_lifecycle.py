"""The same faults in each engine's log give the same verdicts."""

import pytest

from agent.reading import markers
from agent.reading.batch import Batch
from agent.reading.inputs import Probed
from tests.support.engines import each_engine, loading, serving, traceback
from tests.support.logs import document, golden_lines, new_reader, status_of, take_incidents

MAIN, LOAD = "/opt/env/app/main.py <module>", "/opt/env/app/loader.py load_weights"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
ABORT = "terminate called after throwing an instance of 'c10::Error'"
LOST_DEVICE = [ABORT, "  what():  CUDA error: an illegal memory access was encountered"]

IN_A_START = {
    "weights do not fit": (traceback(OOM, MAIN, LOAD), "oom", "memory.gpu-weights"),
    "host memory": (traceback("MemoryError", MAIN, LOAD), "oom", "memory.host"),
    "an unknown exception under load_weights": (
        traceback("IndexError: tuple index out of range", MAIN, LOAD),
        "model_load",
        None,
    ),
    "a missing package": (
        traceback("ModuleNotFoundError: No module named 'heron'", MAIN),
        "config",
        "install.module-missing",
    ),
    "killed": (["./start.sh: line 3:  471 Killed   serve --key s3cr3t"], "crash", "ending.killed"),
    "a lost device": (LOST_DEVICE, "cuda", "cuda.illegal-memory-access"),
}
WHILE_SERVING = {
    "a lost device": (LOST_DEVICE, "cuda", "cuda.illegal-memory-access"),
    "a segmentation fault": (
        ["Fatal Python error: Segmentation fault"],
        "crash",
        "ending.segmentation-fault",
    ),
    "the OOM killer": (
        ["slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch."],
        "oom",
        "ending.out-of-memory-kill",
    ),
    "an assertion": (["app: ring.c:40: push: Assertion `n < size' failed."], "crash", None),
}


def verdict(status):
    failure = status["failure"] or {}
    return status["phase"], status["errors"], failure.get("rule")


@each_engine
@pytest.mark.parametrize("fault", IN_A_START)
def test_a_fault_in_a_start(backend, fault):
    lines, kind, rule = IN_A_START[fault]
    status = status_of(loading(backend) + lines)
    assert verdict(status) == ("failed", {kind: 1}, rule)
    assert (status["backend"], status["starts"]) == (backend, 1)
    assert "s3cr3t" not in str(status)


@each_engine
@pytest.mark.parametrize("fault", WHILE_SERVING)
def test_a_fault_while_serving(backend, fault):
    lines, kind, rule = WHILE_SERVING[fault]
    assert verdict(status_of(serving(backend) + lines)) == ("failed", {kind: 1}, rule)


@each_engine
def test_an_error_that_a_start_survives_costs_nothing(backend):
    head, whole = loading(backend), serving(backend)
    troubled = status_of([*head, *traceback("ImportError: no", MAIN), *whole[len(head) :]])
    clean = status_of(whole)
    assert troubled | {"lines": None} == clean | {"lines": None}


@each_engine
def test_the_earliest_specific_cause_wins_over_later_symptoms(backend):
    later = [*traceback("EOFError", MAIN), "Aborted (core dumped)", "Killed"]
    status = status_of([*loading(backend), *traceback(OOM, MAIN, LOAD), *later])
    assert verdict(status) == ("failed", {"oom": 1}, "memory.gpu-weights")


@each_engine
@pytest.mark.parametrize(
    "ending",
    [
        traceback("KeyboardInterrupt"),
        ["slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2026-01-07T10:29:37 ***"],
    ],
    ids=["Ctrl-C", "Slurm"],
)
def test_an_ending_that_was_asked_for_is_a_stop(backend, ending):
    assert verdict(status_of(serving(backend) + ending)) == ("stopped", {}, None)


@each_engine
def test_a_new_start_after_a_failure_is_ready(backend):
    status = status_of([*serving(backend), *LOST_DEVICE, *serving(backend)])
    # RTP-LLM places a line by its stamp, and these are those of the first start.
    assert (status["phase"], status["starts"], status["errors"]) == ("ready", 2, {"cuda": 1})


@each_engine
@pytest.mark.parametrize(
    ("status", "requested", "expected"),
    [
        (-9, False, ("failed", {"crash": 1}, "ending.killed")),
        (0, False, ("failed", {"crash": 1}, "ending.exit-status")),
        (-15, True, ("stopped", {}, None)),
    ],
)
def test_the_parent_s_word_on_an_exit(backend, status, requested, expected):
    reader = new_reader(supervised=True)
    ending = markers.line(markers.EXIT, status, requested)
    reader.feed(Batch([markers.line(markers.LAUNCH), *serving(backend), ending]))
    assert verdict(document(reader)) == expected
    assert reader.state.starts == 1


@each_engine
def test_a_probe_that_succeeds_ends_the_start_and_the_quoting(backend):
    reader = new_reader()
    reader.feed(Batch(loading(backend)))
    reader.observe(Probed(answers=True))
    reader.feed(Batch([ABORT, "  what():  bad prompt s3cr3t"]))
    assert reader.state.phase == "failed"
    assert "s3cr3t" not in str(document(reader))


def test_a_fault_after_a_clean_stop_belongs_to_a_new_start():
    refused = "vllm serve: error: unrecognized arguments: --max-len s3cr3t"
    status = status_of([*golden_lines("vllm/healthy"), refused])
    assert (status["phase"], status["starts"]) == ("failed", 2)
    assert status["failure"]["message"].endswith("unrecognized arguments: --max-len")


@pytest.mark.parametrize(
    ("lines", "after_a_success"), [(["Killed"], "ready"), (LOST_DEVICE, "failed")]
)
def test_only_an_inferred_failure_is_withdrawn_by_a_success(lines, after_a_success):
    success = 'INFO:     192.0.2.1:1 - "POST /v1/completions HTTP/1.1" 200 OK'
    assert status_of(serving("vllm") + lines)["phase"] == "failed"
    status = status_of([*serving("vllm"), *lines, success])
    assert (status["phase"], bool(status["errors"])) == (
        after_a_success,
        after_a_success != "ready",
    )


def test_a_withdrawn_failure_is_corrected_at_the_server():
    reader = new_reader()
    reader.feed(Batch([*serving("vllm"), "Killed"]))
    assert [each.fatal for each in take_incidents(reader)] == [True]
    reader.feed(Batch(['INFO:     192.0.2.1:1 - "POST /v1/completions HTTP/1.1" 200 OK']))
    assert [(each.number, each.fatal) for each in take_incidents(reader)] == [(1, False)]


def test_a_launch_script_s_crash_is_forgotten_when_an_engine_starts():
    crash = traceback("KeyError: 'HOME'", "/srv/prepare.py <module>")
    assert status_of(crash)["backend"] == "generic"
    status = status_of([*crash, "Starting anyway", *serving("llamacpp")])
    assert (status["backend"], *verdict(status)) == ("llamacpp", "ready", {}, None)
