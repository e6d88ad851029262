from types import SimpleNamespace

import pytest

from agent.host.gpus.xids import describe_xids
from agent.reading.batch import Batch
from agent.schema.hardware import Gpu
from agent.sidecar.gpu_faults import GpuFaults
from tests.support.engines import serving
from tests.support.logs import new_reader

CRASH = "CUDA error: an illegal memory access was encountered"


def watch(lines):
    reader = new_reader()
    reader.feed(Batch(lines))
    hardware = SimpleNamespace(refresh=lambda: None, gpus=[])
    faults = GpuFaults(reader.state, hardware)
    faults.update()
    return reader, hardware, faults


def faults_with(*gpus):
    _, hardware, faults = watch(serving("llamacpp"))
    hardware.gpus = list(gpus)
    faults.update()
    return faults


def test_a_program_s_error_and_another_engine_s_gpu_are_no_finding():
    own = Gpu("GPU-a", errors=describe_xids([31], []))
    assert faults_with(own, Gpu("GPU-b", lost=True, used=False)).findings == []


@pytest.mark.parametrize("others", [[], [Gpu("GPU-b", lost=True)]])
def test_a_fault_of_every_gpu_that_the_engine_may_use_degrades_it(others):
    faults = faults_with(Gpu("GPU-a", lost=True), *others)
    assert faults.degradation == "GPU-a has fallen off the bus."
    assert [finding.id for finding in faults.findings] == ["gpu_fault"]


def test_a_fault_is_the_host_s_when_the_engine_s_gpus_are_not_known():
    faults = faults_with(Gpu("GPU-a"), Gpu("GPU-b", lost=True))
    (finding,) = faults.findings
    assert faults.degradation is None
    assert finding.id == "host_gpu_fault"
    assert "GPU-b has fallen off the bus" in finding.text


def test_an_xid_is_attached_once_to_the_crash_that_follows_it_and_not_to_an_old_one():
    for lines, later, count in (
        (serving("llamacpp"), [CRASH], 1),
        ([*serving("llamacpp"), CRASH], [], 0),
    ):
        reader, hardware, faults = watch(lines)
        hardware.gpus = [Gpu("GPU-a", errors=describe_xids([31], []))]
        reader.feed(Batch(later))
        faults.update(), faults.update()
        (incident,) = reader.state.faults.unreported.values()
        assert sum("Xid 31" in line for line in incident.evidence) == count
        assert reader.state.failure.evidence == incident.evidence
