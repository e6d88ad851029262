"""When to calibrate, on a clock that the test turns."""

import pytest

from agent.core.calibration import Calibration
from agent.core.fold import Fold
from agent.engines.dialect import Description
from agent.sidecar import calibrator as module
from agent.sidecar.calibrator import QUIET_SPELL, Calibrator
from agent.sidecar.checkpoint import Attempts
from agent.sidecar.prober import Finding, Target
from agent.sidecar.settings import Settings
from parsers.events import Certainty, Described, Diagnosis, Error, Finished, Ready, Starting

FINDING = Finding(
    Target("http://unused", "tgi", 1, True), description=Description(backend="tgi", model="m")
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


class Box:
    def __init__(self, when):
        self.fold, self.now = Fold(), 1000.0
        self.calibrator = Calibrator(Settings(state_dir="", calibrate=when), None, Attempts(), {})
        self.start()

    def start(self):
        for event in (Starting(), Described(counts=("finished",)), Ready()):
            self.fold.apply(event)

    def calibrates_after(self, seconds):
        self.now += seconds
        self.calibrator.step(self.fold, FINDING, [], self.now)
        return self.calibrator.running


def test_idle_waits_for_a_quiet_spell_and_does_not_unready_the_engine():
    box = Box("idle")
    box.fold.apply(Finished())
    assert not box.calibrates_after(0)
    assert not box.calibrates_after(QUIET_SPELL - 1)
    assert box.calibrates_after(2)
    assert not box.calibrator.holds_readiness(box.now)


def test_readiness_waits_no_longer_than_the_budget():
    box = Box("startup")
    assert box.calibrates_after(0)
    assert [box.calibrator.holds_readiness(box.now + late) for late in (89, 91)] == [True, False]


@pytest.mark.parametrize(("when", "tries_again"), [("startup", False), ("idle", True)])
def test_a_failed_run_is_never_kept(monkeypatch, when, tries_again):
    monkeypatch.setattr(SilentChild, "result", Calibration(error="requests failed"))
    box = Box(when)
    assert [box.calibrates_after(seconds) for seconds in (0, 0, 3, 3)] == [True, True, False, False]
    assert (box.calibrator.stored, box.calibrator.shown) == ({}, None)
    assert "requests failed" in box.calibrator.note
    assert box.calibrates_after(3600) == tries_again


def test_an_engine_that_dies_under_calibration_twice_is_spared():
    box = Box("startup")
    for _ in range(2):
        assert box.calibrates_after(1)
        box.fold.apply(Error(1, Diagnosis("oom", "", "", Certainty.CAUSE), fatal=True))
        assert not box.calibrates_after(1)
        box.start()
    assert not box.calibrates_after(1)
    assert "died under calibration" in box.calibrator.note
