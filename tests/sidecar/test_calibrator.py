"""When to calibrate, on a clock that the test turns."""

import pytest

from agent.engines.dialect import Description
from agent.reading.inputs import FlagsRead
from agent.schema.calibration import Calibration, Sustained
from agent.schema.hardware import Gpu
from agent.schema.report import Command
from agent.sidecar.calibration import attempt as module
from agent.sidecar.calibration.calibrator import QUIET_PERIOD, Calibrator
from agent.sidecar.collectors.schedule import ProbeResult, ProbeTarget
from agent.sidecar.settings import Settings
from agent.sidecar.state.store import StateStore
from parsers.events import Certainty, Described, Diagnosis, Error, Finished, Ready, Starting

PROBE = ProbeResult(
    ProbeTarget("http://unused", "tgi", 1, True),
    "http://unused",
    description=Description(backend="tgi", model="m"),
)


class SilentChild:
    sent = succeeded = 0
    result = None

    def __init__(self, plan):
        pass

    def read(self):
        pass

    def end(self):
        pass


@pytest.fixture(autouse=True)
def no_real_load(monkeypatch):
    monkeypatch.setattr(module, "CalibrationChild", SilentChild)


class Worker:
    def __init__(self, when):
        settings = Settings(state_dir="/nonexistent", calibrate=when, holds_readiness=True)
        self.store, self.now, self.gpus, self.commands = StateStore(settings), 1000.0, [], []
        self.state = self.store.checkpoint.engine
        self.calibrator = Calibrator(settings, self.store)
        self.start()

    def start(self):
        for event in (Starting(), Described(counts=("finished",)), Ready()):
            self.state.apply(event)

    def calibrates_after(self, seconds):
        self.now += seconds
        self.calibrator.step(PROBE, self.gpus, self.commands, self.now)
        return self.calibrator.running


def test_idle_waits_for_a_quiet_period_and_does_not_unready_the_engine():
    worker = Worker("idle")
    worker.state.apply(Finished())
    assert not worker.calibrates_after(0)
    assert not worker.calibrates_after(QUIET_PERIOD - 1)
    assert worker.calibrates_after(2)
    assert not worker.calibrator.holds_readiness(worker.now)


def test_readiness_waits_no_longer_than_the_budget():
    worker = Worker("startup")
    assert worker.calibrates_after(0)
    assert [worker.calibrator.holds_readiness(worker.now + late) for late in (89, 91)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("when", "tries_again"), [("startup", False), ("idle", True)])
def test_a_failed_run_is_never_kept(monkeypatch, when, tries_again):
    monkeypatch.setattr(SilentChild, "result", Calibration(error="requests failed"))
    worker = Worker(when)
    assert [worker.calibrates_after(seconds) for seconds in (0, 0, 3, 3)] == [
        True,
        True,
        False,
        False,
    ]
    assert (worker.store.calibrations, worker.calibrator.shown) == ({}, None)
    assert "requests failed" in worker.calibrator.note
    assert worker.calibrates_after(3600) == tries_again


def test_a_pause_stops_it_and_it_goes_on_afterwards_without_unreadying_the_engine():
    worker = Worker("startup")
    worker.commands = None
    assert (worker.calibrates_after(0), worker.calibrator.holds_readiness(worker.now)) == (
        False,
        True,
    )
    worker.commands = []
    assert worker.calibrates_after(0)
    worker.commands = [Command("pause_calibration")]
    assert (worker.calibrates_after(1), "paused" in worker.calibrator.note) == (False, True)
    worker.commands = [Command("run_a_command")]
    assert (worker.calibrates_after(1), worker.calibrator.holds_readiness(worker.now)) == (
        True,
        False,
    )


@pytest.mark.parametrize(("when", "obeys"), [("idle", True), ("startup", False), ("never", False)])
def test_the_worker_decides_on_a_request_to_recalibrate(monkeypatch, when, obeys):
    monkeypatch.setattr(SilentChild, "result", Calibration(sustained=Sustained(concurrency=1)))
    worker = Worker(when)
    assert [worker.calibrates_after(3) for _ in range(4)][-1] is False
    worker.state.apply(Finished())
    worker.commands = [Command("recalibrate", id="1")]
    assert [worker.calibrates_after(seconds) for seconds in (1, QUIET_PERIOD)] == [False, obeys]
    worker.commands = [Command("recalibrate", id="1")]
    assert [worker.calibrates_after(QUIET_PERIOD) for _ in range(4)][-2:] == [False, False]


def test_only_the_engine_s_gpus_are_in_the_fingerprint(monkeypatch):
    monkeypatch.setattr(SilentChild, "result", Calibration(sustained=Sustained(concurrency=1)))
    worker = Worker("startup")
    worker.gpus = [Gpu("A", power_limit=300), Gpu("B", power_limit=300)]
    assert [worker.calibrates_after(3) for _ in range(2)] == [True, False]
    worker.state.apply(Finished())
    stale = []
    for ours, others in ((300, 300), (300, 200), (200, 200)):
        worker.gpus = [
            Gpu("A", power_limit=ours, used=True),
            Gpu("B", power_limit=others, used=False),
        ]
        worker.calibrates_after(1)
        stale.append(worker.calibrator.shown.stale)
    assert stale == [False, False, True]


def test_an_engine_that_dies_under_calibration_twice_is_spared():
    worker = Worker("startup")
    for _ in range(2):
        assert worker.calibrates_after(1)
        worker.state.apply(Error(Diagnosis("oom", "", "", Certainty.CAUSE), fatal=True))
        assert not worker.calibrates_after(1)
        worker.start()
    assert not worker.calibrates_after(1)
    assert "died under calibration" in worker.calibrator.note


def test_a_request_that_waits_for_the_next_start_holds_that_start_s_readiness(monkeypatch):
    monkeypatch.setattr(SilentChild, "result", Calibration(sustained=Sustained(concurrency=1)))
    worker = Worker("startup")
    assert [worker.calibrates_after(1) for _ in range(2)] == [True, False]
    holds = []
    for number, begin in enumerate((lambda: None, worker.start)):
        worker.commands = [Command("recalibrate", id=str(number))]
        begin()
        holds.append((worker.calibrates_after(1), worker.calibrator.holds_readiness(worker.now)))
        worker.calibrates_after(1)
    assert holds == [(True, False), (True, True)]


def test_a_result_from_before_flags_were_read_is_kept_until_they_change(monkeypatch):
    monkeypatch.setattr(SilentChild, "result", Calibration(sustained=Sustained(concurrency=1)))
    worker = Worker("startup")
    assert [worker.calibrates_after(3) for _ in range(2)] == [True, False]
    worker.state.apply(Finished())
    # An upgrade reads the command line, and one more setting from the log.
    worker.state.apply(Described(settings={"unified": True}))
    stale = []
    for flags in (
        {"--threads": "4"},
        {"--threads": "4", "--ubatch-size": "1"},
        {},
        {"--threads": "4"},
    ):
        worker.state.apply(FlagsRead(flags))
        worker.calibrates_after(1)
        stale.append(worker.calibrator.shown.stale)
    assert stale == [False, True, True, False]
