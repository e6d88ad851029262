"""When waiting clients mean a stall, on a clock that the test turns."""

import math

import pytest

from agent.analysis.health.stall import Clients, Signs, StallWatch
from agent.schema.hardware import ProcessTree

BUSY, IDLE = ProcessTree(7, cpu_cores=1.0), ProcessTree(7, cpu_cores=0.0)
STOPPED = ProcessTree(7, cpu_cores=1.0, stopped=[8])


class Engine:
    def __init__(self, process=IDLE, silent_clients=0):
        self.watch, self.now = StallWatch(60), 0
        self._process, self._silent_clients = process, silent_clients

    def is_stalled_after(self, seconds, waiting=0, gave_up=0, has_moved=False):
        for second in range(seconds):
            self.now += 1
            clients = Clients(waiting, gave_up=gave_up * (second == 0))
            signs = Signs(has_moved, 0, False, clients, self._process, self._silent_clients)
            self.watch.observe(signs, self.now)
        return self.watch.is_stalled


def test_an_idle_day_raises_no_doubt():
    engine = Engine()
    assert not engine.is_stalled_after(86400)
    assert not engine.watch.wants_canary


def test_a_canary_is_wanted_halfway_and_settles_it():
    engine = Engine()
    assert (engine.is_stalled_after(29, waiting=1), engine.watch.wants_canary) == (False, False)
    assert (engine.is_stalled_after(2, waiting=1), engine.watch.wants_canary) == (False, True)
    engine.watch.canary_is_open = True
    assert not engine.is_stalled_after(35, waiting=1)
    engine.watch.canary_failed("no answer")
    assert engine.is_stalled_after(1, waiting=1)
    assert engine.watch.reason == "no progress for 66 s, with 1 client waiting; no answer"


def test_clients_that_time_out_one_after_another_are_one_wait():
    engine = Engine()
    for _ in range(4):
        assert not engine.is_stalled_after(10, waiting=1)
        assert not engine.is_stalled_after(5, gave_up=1)
    assert engine.is_stalled_after(2, waiting=1)


def test_one_client_that_changes_its_mind_leaves_the_engine_idle():
    engine = Engine()
    engine.is_stalled_after(20, waiting=1)
    for _ in range(100):
        assert not engine.is_stalled_after(1, gave_up=engine.now == 20)
        assert not engine.watch.wants_canary


@pytest.mark.parametrize("has_canary", [True, False])
def test_a_stall_outlasts_its_clients_while_a_canary_can_end_it(has_canary):
    engine = Engine()
    engine.watch.has_canary = has_canary
    assert engine.is_stalled_after(61, waiting=3)
    assert engine.is_stalled_after(30, gave_up=3)
    assert engine.is_stalled_after(3600) == has_canary
    assert not engine.is_stalled_after(1, has_moved=True)


@pytest.mark.parametrize(
    ("process", "gave_up", "seconds", "is_stalled"),
    [
        pytest.param(BUSY, 0, 800, False, id="computing"),
        pytest.param(BUSY, 0, 901, True, id="for too long"),
        pytest.param(BUSY, 3, 61, True, id="while clients give up"),
        pytest.param(IDLE, 0, 61, True, id="asleep"),
        pytest.param(STOPPED, 0, 61, True, id="one process is stopped"),
    ],
)
def test_an_engine_that_works_in_silence(process, gave_up, seconds, is_stalled):
    engine = Engine(process, silent_clients=math.inf)
    assert engine.is_stalled_after(seconds, waiting=2, gave_up=gave_up) == is_stalled


def test_a_stopped_process_is_a_stall_without_any_request_of_ours():
    engine = Engine(STOPPED)
    assert (engine.is_stalled_after(61), engine.watch.wants_canary) == (True, False)
    assert engine.watch.reason.endswith("process 8 is stopped")
