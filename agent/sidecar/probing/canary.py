"""Decides when to send a canary, and what its outcome means."""

import threading
from collections.abc import Callable

from msgspec.structs import replace

from agent.core.engine_state import EngineState
from agent.core.formatting import duration
from agent.core.inputs import CalibrationServed
from agent.engines.canary import CanaryRefusedError, send_canary
from agent.engines.client import EngineClient, EngineError, EngineHangsError
from agent.engines.registry import DIALECTS
from agent.sidecar.probing.schedule import ProbeResult
from agent.sidecar.settings import Settings

_MIN_TIMEOUT = 10.0
_FAILURES_THAT_COUNT = 2


class Canary:
    def __init__(self, settings: Settings, state: EngineState, wake: Callable[[], None]) -> None:
        self._settings, self._state, self._wake = settings, state, wake
        self._timeout = min(settings.stall_after, max(_MIN_TIMEOUT, settings.canary or 0))
        self.is_open = False
        # Written by the thread: whether a request was served, or why not.
        self._outcome: bool | EngineError | None = None
        self._successes: object = None
        self._steps_at_send: object = None
        self._quiet_since, self._failures = 0.0, 0
        # Why the engine is stalled, and why canaries are of no use.
        self.problem: str | None = None
        self.warning: str | None = None

    def step(self, probe: ProbeResult | None, now: float, *, may_send: bool) -> None:
        state, after = self._state, self._settings.canary
        if after is None:
            return
        # A stream's access line comes before any token, so it is no success.
        timed = state.histograms["e2e"].sum if "e2e" in state.histograms else None
        tokens, embeddings = state.requests.output_tokens, state.requests.embeddings
        successes = (state.starts, state.phase, timed, tokens or 0, embeddings or 0)
        if successes != self._successes:
            self._successes, self._quiet_since = successes, now
            self.problem, self._failures = None, 0
        steps = (state.progress, probe.scrape.progress if probe and probe.scrape else None)
        if (outcome := self._outcome) is not None:
            self.is_open, self._outcome, self._quiet_since = False, None, now
            self._conclude(outcome, has_moved=steps != self._steps_at_send)
        elif not self.is_open and may_send and probe and now - self._quiet_since >= after:
            self._steps_at_send, self._quiet_since = steps, now
            self._send(probe)

    def _send(self, probe: ProbeResult) -> None:
        run, engine = self._state.run, probe.description
        if self._state.phase != "ready" or run.is_asleep or probe.problem or engine is None:
            return
        # Requests would keep an engine that sleeps when idle awake for ever.
        if probe.sleeps_when_idle or DIALECTS[engine.backend].makes_images:
            return
        described = replace(engine, context_tokens=run.capacity.context_tokens)
        client = EngineClient(probe.url, probe.api_key, verify=probe.verify)

        def send() -> None:
            try:
                self._outcome = send_canary(client, described, self._timeout)
            except EngineError as error:
                self._outcome = error
            self._wake()

        self.is_open = True
        threading.Thread(target=send, daemon=True).start()

    def _conclude(self, outcome: bool | EngineError, *, has_moved: bool) -> None:
        self.warning = None
        if isinstance(outcome, CanaryRefusedError):
            self.warning = f"The engine does not accept --canary requests. {outcome}"
        elif isinstance(outcome, EngineHangsError):
            # Behind a long queue it waits too, but then the engine takes steps.
            waited = duration(self._timeout)
            self.problem = None if has_moved else f"a one-token request got no answer in {waited}"
        elif isinstance(outcome, EngineError):
            self._failures += 1
            if self._failures >= _FAILURES_THAT_COUNT and not has_moved:
                self.problem = f"one-token requests fail. {outcome}"
        else:
            self.problem, self._failures = None, 0
            self._state.apply(CalibrationServed(int(outcome)))
