"""`make test-gpu` itself, from wheels, on the CPU and with a simulated driver."""

import importlib.util
import sys

import pytest

from tests.deploy.wheels import ROOT, gather_wheels
from tests.support.programs import lacking

RUN = ROOT / "tests/gpu/run"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_step_passes(programs, tmp_path):
    if importlib.util.find_spec("torch") is None:
        lacking("needs torch: install the gpu extra")
    gather_wheels(tmp_path / "wheels", also=("pip", "pytest", "pytest-timeout"))
    settings = {
        "GPU": "simulated",
        "PYTHON": sys.executable,
        "WHEELS": str(tmp_path / "wheels"),
        "TIME_LIMIT": "1000",
    }
    steps = programs.start(RUN, f"--basetemp={tmp_path}/steps", env=settings)
    assert steps.process.wait() == 0, steps.stdout + steps.stderr
    assert " 9 passed in " in steps.stdout
