"""Runs the checks of the hardware, and attaches a GPU's errors to the crash that they precede."""

import time

from agent.analysis.checks import registry
from agent.analysis.checks.gpu_faults import crash_evidence
from agent.reading.engine_state import EngineState
from agent.reading.inputs import EvidenceFound
from agent.schema.problems import Problem
from agent.sidecar.collectors.registry import Collectors


class GpuFaults:
    def __init__(self, state: EngineState, collectors: Collectors) -> None:
        self._state = state
        self._collectors = collectors
        self.findings: list[Problem] = []
        # The fault that makes the worker degraded, if there is one.
        self.degradation: str | None = None
        # An engine that had failed before we started may have done so long before any error.
        self._saw_it_running = False
        self._phase = state.phase

    def update(self) -> None:
        self._add_evidence()
        since = {finding.id: finding.since for finding in self.findings}
        self.findings = []
        self.degradation = None
        for check in registry.CHECKS:
            if fault := check.find_fault(self._collectors.gpus):
                began = since.get(check.id, time.time() // 1)
                self.findings.append(Problem(check.id, fault.text, fault.hint, began))
                if check.degrades:
                    self.degradation = self.degradation or fault.text

    def _add_evidence(self) -> None:
        gpus = self._collectors.gpus
        phase = self._state.phase
        has_just_failed = phase == "failed" and self._phase != "failed"
        if gpus and has_just_failed:
            self._collectors.refresh()
        self._phase = phase
        if phase != "failed":
            self._saw_it_running = phase in ("loading", "ready")
        elif self._saw_it_running and (evidence := crash_evidence(gpus)):
            self._state.apply(EvidenceFound(evidence))
