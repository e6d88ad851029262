from types import SimpleNamespace

from agent.host.gpus.xids import describe_xids
from agent.reading.reader import Batch
from agent.schema.hardware import Gpu
from agent.sidecar.gpu_faults import GpuFaults
from tests.support.engines import serving
from tests.support.logs import new_reader

CRASH = "CUDA error: an illegal memory access was encountered"


def watch(lines):
    reader, hardware = (
        new_reader(),
        SimpleNamespace(refresh=lambda: None, latest=SimpleNamespace(gpus=[])),
    )
    reader.feed(Batch(lines))
    faults = GpuFaults(reader.state, hardware)
    assert faults.update() is None
    return reader, hardware.latest, faults


def test_only_a_hardware_fault_of_the_engine_s_own_gpu_is_a_finding():
    _, hardware, faults = watch(serving("llamacpp"))
    hardware.gpus = [
        Gpu("GPU-a", errors=describe_xids([31], [])),
        Gpu("GPU-b", lost=True, used=False),
    ]
    assert faults.update() is None
    assert faults.of_host is None
    hardware.gpus = [Gpu("GPU-a", lost=True)]
    assert faults.update() == "GPU-a has fallen off the bus."
    assert faults.of_engine.id == "gpu_fault"


def test_a_fault_is_the_host_s_when_the_engine_s_gpus_are_not_known():
    _, hardware, faults = watch(serving("llamacpp"))
    hardware.gpus = [Gpu("GPU-a"), Gpu("GPU-b", lost=True)]
    assert faults.update() is None
    assert faults.of_host.id == "host_gpu_fault"
    assert "GPU-b has fallen off the bus" in faults.of_host.text
    # Whichever it uses is now broken.
    hardware.gpus = [Gpu("GPU-a", lost=True), Gpu("GPU-b", lost=True)]
    assert faults.update() == "GPU-a has fallen off the bus."
    assert faults.of_host is None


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
