"""Keeps the estimate of the worker's capacity up to date."""

from agent.analysis.capacity.estimate import NoEstimate, estimate
from agent.analysis.capacity.traffic import TrafficFit, slowdown
from agent.analysis.traffic.interval import Interval
from agent.reading.engine_state import EngineState
from agent.schema.calibration import Calibration
from agent.schema.capacity import Estimate, PerformanceModel
from agent.schema.hardware import Gpu
from agent.schema.status import Recent
from agent.sidecar.settings import Settings


class Estimator:
    def __init__(self, settings: Settings, state: EngineState, fit: TrafficFit) -> None:
        self._state = state
        self._fit = fit
        self._slo = settings.limits
        self.estimate: Estimate | None = None
        self.lack: NoEstimate | None = None
        self._inputs: object = None
        # The model from before any trouble, since the live one follows a slowdown.
        self._usual_model: PerformanceModel | None = None

    def observe(self, interval: Interval, gpus: list[Gpu] | None, scrape_age: float) -> None:
        """`gpus` is None while the engine's set-up is not yet known."""
        key = None if gpus is None else self._state.setup(gpus).timing_key()
        self._fit.observe(interval, key, scrape_age=scrape_age)

    def update(
        self, calibration: Calibration | None, recent: Recent | None, *, is_usual: bool
    ) -> None:
        state = self._state
        inputs = (state.phase, calibration, recent, self._fit.taken)
        if inputs == self._inputs:
            return
        self._inputs, is_serving = inputs, state.phase == "ready"
        result = (
            estimate(self._fit, calibration, state.run.capacity, recent, self._slo)
            if is_serving
            else NoEstimate("The engine is not serving.")
        )
        self.estimate = result if isinstance(result, Estimate) else None
        self.lack = result if isinstance(result, NoEstimate) else None
        if is_usual and is_serving:
            self._usual_model = self.estimate.model if self.estimate else None

    def compare(self, now: Interval, usual: Interval) -> float | None:
        """How many times as long the same work takes. The model's own bias cancels out."""
        if self._usual_model is None:
            return None
        new, old = (slowdown(self._usual_model, each) for each in (now, usual))
        return new / old if new and old else None
