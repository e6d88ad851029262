"""Turns a GPU's hardware fault into a finding, and attaches Xids to the crash that they precede."""

import time

from agent.analysis.checks.gpu_faults import crash_evidence, engine_fault, host_fault
from agent.reading.engine_state import EngineState
from agent.reading.inputs import EvidenceFound
from agent.schema.problems import Problem
from agent.sidecar.collectors.hardware_sampler import HardwareSampler


class GpuFaults:
    def __init__(self, state: EngineState, hardware: HardwareSampler) -> None:
        self._state, self._hardware = state, hardware
        # A fault of one of the engine's GPUs, and one of a GPU whose user is not known.
        self.of_engine: Problem | None = None
        self.of_host: Problem | None = None
        # An engine that had failed before we started may have done so long before any Xid.
        self._saw_it_running = False
        self._phase = state.phase

    def update(self) -> str | None:
        """Returns the fault, if one of the engine's GPUs has one."""
        gpus, state = self._hardware.latest.gpus, self._state
        has_just_failed = state.phase == "failed" and self._phase != "failed"
        if gpus and has_just_failed:
            self._hardware.refresh()
        self._phase = state.phase
        if state.phase != "failed":
            self._saw_it_running = state.phase in ("loading", "ready")
        elif self._saw_it_running and (evidence := crash_evidence(gpus)):
            state.apply(EvidenceFound(evidence))
        self.of_engine = _finding("gpu_fault", engine_fault(gpus), self.of_engine)
        self.of_host = _finding("host_gpu_fault", host_fault(gpus), self.of_host)
        return self.of_engine.text if self.of_engine else None


def _finding(name: str, fault: Problem | None, before: Problem | None) -> Problem | None:
    since = before.since if before else time.time() // 1
    return fault and Problem(name, fault.text, fault.hint, since)
