"""Decides when to send a canary, and what its outcome means."""

import math
import threading
from collections.abc import Callable

from msgspec.structs import replace

from agent.analysis.health.stall import StallWatch
from agent.engines.canary import Answer, send_canary
from agent.engines.catalog import ENGINES
from agent.engines.client import EngineClient, EngineError, EngineHangsError
from agent.engines.dialect import Description
from agent.reading.engine_state import EngineState
from agent.reading.inputs import CalibrationServed, CountedAsOwn
from agent.reading.outcomes import EMBEDDED, FINISHED
from agent.render.units import duration
from agent.sidecar.collectors.schedule import ProbeResult
from agent.sidecar.settings import Settings
from parsers.formats.access import kind_of_status

_MIN_TIMEOUT = 10.0
_FAILURES_THAT_COUNT = 2


class Canary:
    def __init__(
        self, settings: Settings, state: EngineState, stall: StallWatch, wake: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._state = state
        self._stall = stall
        self._wake = wake
        wanted = settings.canary or settings.stall_after / 2
        self._timeout = min(settings.stall_after, max(_MIN_TIMEOUT, wanted))
        self.is_open = False
        self.sent_at = -math.inf
        # The thread adds the engine's answer, the reason for having none, or None if none was sent.
        self._outcomes: list[Answer | EngineError | None] = []
        self._successes: object = None
        self._steps_at_send: object = None
        self._quiet_since = 0.0
        self._failures = 0
        # The last one was not sent, or was refused.
        self._is_useless = False
        # Why the engine is stalled, and why canaries are of no use.
        self.problem: str | None = None
        self.warning: str | None = None

    def step(self, probe: ProbeResult | None, now: float, *, may_send: bool) -> bool:
        """True if the engine has just served one."""
        state, stall = self._state, self._stall
        # A stream's access line comes before any token, so it is no success.
        timed = state.histograms["e2e"].sum if "e2e" in state.histograms else None
        tokens, embeddings = state.requests.output_tokens, state.requests.embeddings
        successes = (state.starts, state.phase, timed, tokens or 0, embeddings or 0)
        if successes != self._successes:
            self._successes = successes
            self._quiet_since = now
            self.problem = None
            self._failures = 0
        steps = (state.progress, probe.scrape.progress if probe and probe.scrape else None)
        engine, is_served = self._engine_to_ask(probe), False
        if self._outcomes:
            self.is_open = False
            self._quiet_since = now
            is_served = self._conclude(self._outcomes.pop(), steps != self._steps_at_send, now)
        elif probe and engine and may_send and not self.is_open and self._is_due(now):
            self._steps_at_send = steps
            self._quiet_since = now
            self.sent_at = now
            self._send(probe, engine)
        stall.has_canary = engine is not None and not self._is_useless
        stall.canary_is_open = self.is_open
        return is_served

    def _is_due(self, now: float) -> bool:
        every = self._settings.canary
        if every and now - self._quiet_since >= every:
            return True
        return self._stall.wants_canary and now - self.sent_at >= self._timeout / 2

    def _engine_to_ask(self, probe: ProbeResult | None) -> Description | None:
        state = self._state
        if self._settings.canary == 0 or state.phase != "ready" or state.run.is_asleep:
            return None
        if probe is None or probe.problem or (engine := probe.description) is None:
            return None
        # Requests would keep an engine that sleeps when idle awake for ever.
        if probe.sleeps_when_idle or ENGINES[engine.backend].makes_images:
            return None
        # One half of a pair cannot serve a request alone.
        return None if engine.role in ("prefill", "decode") else engine

    def _send(self, probe: ProbeResult, engine: Description) -> None:
        described = replace(engine, context_tokens=self._state.run.capacity.context_tokens)
        client = EngineClient(probe.url, probe.api_key, verify=probe.verify)

        def send() -> None:
            try:
                self._outcomes.append(send_canary(client, described, self._timeout))
            except EngineError as error:
                self._outcomes.append(error)
            self._wake()

        self.is_open = True
        threading.Thread(target=send, daemon=True).start()

    def _conclude(self, outcome: Answer | EngineError | None, has_moved: bool, now: float) -> bool:
        self.warning = None
        self._is_useless = outcome is None or (isinstance(outcome, Answer) and outcome.is_refusal)
        if isinstance(outcome, EngineHangsError):
            # Behind a long queue it waits too, but then the engine takes steps.
            waited = duration(self._timeout)
            self._failed(f"a one-token request got no answer in {waited}", is_sure=not has_moved)
        elif isinstance(outcome, EngineError):
            self._errored(str(outcome), has_moved)
        elif outcome is None:
            self.problem = None
        elif outcome.is_served:
            self.problem = None
            self._failures = 0
            self._is_useless = not outcome.has_result
            if outcome.has_result:
                self._stall.clear(now)
            self._state.apply(CalibrationServed(1))
            self._state.apply(CountedAsOwn(EMBEDDED if outcome.embeds else FINISHED))
            return outcome.has_result
        else:
            self._rejected(outcome, has_moved)
        return False

    def _rejected(self, answer: Answer, has_moved: bool) -> None:
        words = f"{answer.path} returned HTTP {answer.status}."
        if answer.status == 200:
            words = f"{answer.path} returned an error."
        elif self._settings.has_log and answer.status != 404:
            self._state.apply(CountedAsOwn(kind_of_status(answer.status)))
        if not answer.is_refusal:
            self._errored(words, has_moved)
        elif self._settings.canary:
            self.warning = f"The engine does not accept --canary requests. {words}"

    def _errored(self, words: str, has_moved: bool) -> None:
        self._failures += 1
        is_sure = self._failures >= _FAILURES_THAT_COUNT and not has_moved
        self._failed(f"one-token requests fail. {words}", is_sure=is_sure)

    def _failed(self, problem: str, *, is_sure: bool) -> None:
        self._stall.canary_failed(problem)
        # While clients wait, there is more to weigh than this request.
        is_routine = bool(self._settings.canary) and not self._stall.has_clients
        self.problem = problem if is_sure and is_routine else None
