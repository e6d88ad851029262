"""Decides what the receivers are told: the engine's present state, and never the log's history."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from agent.core.fold import Fold
from agent.sidecar.calibrator import Calibrator
from agent.sidecar.vast import messages
from agent.sidecar.vast.messages import Message
from agent.sidecar.vast.settings import Perf, VastSettings
from parsers.events import Finished
from parsers.redact import redact

# The launch script writes this line, not the engine.
_LOADING_LINE = "starting model download"
# The first fatal line is seldom the one that names the cause.
_CAUSE_WAIT = 1.0
# For the engine to answer its first probe, without which no test can begin.
_TEST_WAIT = 10.0


class Outlet(Protocol):
    def send(self, batch: list[Message]) -> None: ...

    def withdraw_error(self) -> None:
        """One that is still unsent is over, and would silence the receiver for good."""

    def send_done(self, batch: list[Message]) -> None: ...


@dataclass
class _Spell:
    """One phase of one start, and what has been said of it."""

    key: tuple[int, str]
    began: float
    loadtime: float | None = None
    outcome: Perf | str | None = None


class VastWatcher:
    def __init__(
        self, settings: VastSettings, fold: Fold, calibrator: Calibrator, outlet: Outlet, now: float
    ) -> None:
        self._settings, self._fold, self._calibrator = settings, fold, calibrator
        self._outlet, self._began = outlet, now
        self._spell: _Spell | None = None
        # The spell in which the loading line came, and whether it has been passed on.
        self._announced_in: tuple[int, str] | None = None
        self._owes_loading = False
        # Held until the step, so that none overtakes news of the start that served it.
        self._done: list[Message] = []
        self.problem: str | None = None

    def other_line(self, text: str) -> None:
        if text.strip() == _LOADING_LINE:
            self._announced_in, self._owes_loading = self._key, True

    def finished(self, event: Finished, text: str) -> None:
        is_a_customers = self._spell is not None and not self._calibrator.running
        if is_a_customers and (message := messages.done(self._fold.backend, event, text)):
            self._done.append(message)

    def step(self, now: float, *, is_last: bool = False) -> None:
        """Call it only once the log's history has been read."""
        fold, is_history = self._fold, self._spell is None
        if self._spell is None or self._spell.key != self._key:
            if self._spell and self._spell.key[1] == "failed":
                self._outlet.withdraw_error()
            self._spell = _Spell(self._key, now)
        spell, is_announced = self._spell, self._announced_in == self._key
        # While the engine serves no ready line would follow, and the receiver would stay silent.
        if self._owes_loading and not (is_announced and fold.phase == "ready"):
            self._owes_loading = False
            if not is_history or is_announced or fold.phase in ("unknown", "loading"):
                self._outlet.withdraw_error()
                self._outlet.send([messages.LOADING])
        knows_cause = is_history or is_last or now - spell.began >= _CAUSE_WAIT
        if fold.phase == "ready":
            self._while_ready(spell, now, is_history=is_history, is_last=is_last)
        elif fold.failure and knows_cause and spell.outcome is None:
            spell.outcome = redact(f"{fold.failure.kind}: {fold.failure.message}")
            if not is_announced:  # or the launch script is at work again, and the failure is over
                self._outlet.send(messages.error(spell.outcome))
        if self._done:
            self._outlet.send_done(self._done)
            self._done = []

    @property
    def is_waiting(self) -> bool:
        """A message will be due soon, even if the log is quiet."""
        spell = self._spell
        return spell is not None and spell.outcome is None and spell.key[1] in ("ready", "failed")

    @property
    def _key(self) -> tuple[int, str]:
        return self._fold.starts, self._fold.phase

    def _while_ready(self, spell: _Spell, now: float, *, is_history: bool, is_last: bool) -> None:
        life = self._fold.life
        if spell.loadtime is None:
            by_its_log = life.timeline.startup.seconds if is_history else None
            spell.loadtime = now - self._began if by_its_log is None else by_its_log
            # Stable Diffusion's receiver fails on any capacity.
            has_capacity = life.capacity.kv_tokens and self._fold.backend != "a1111"
            capacity = messages.capacity(life.capacity) if has_capacity else []
            self._outlet.send([*capacity, *messages.loaded(spell.loadtime)])
        outcome = self._outcome(is_overdue=is_last or now - spell.began > _TEST_WAIT)
        # A failure is told once, and never takes the place of a result.
        if outcome not in (None, spell.outcome) and (
            isinstance(outcome, Perf) or not spell.outcome
        ):
            spell.outcome = outcome
            if isinstance(outcome, Perf) and outcome is not self._settings.given:
                self._write(outcome)
            self._outlet.send(messages.loaded(spell.loadtime, outcome))

    def _outcome(self, *, is_overdue: bool) -> Perf | str | None:
        calibrator = self._calibrator
        perf = messages.perf_of(calibrator.current) if calibrator.current else None
        if perf := perf or self._settings.given:
            return messages.out_of_bounds(perf, self._settings.bounds) or perf
        if calibrator.running or not (is_overdue or calibrator.has_given_up):
            return None
        return redact(f"no perf test: {calibrator.note or 'the engine did not answer'}")

    def _write(self, perf: Perf) -> None:
        path = Path(self._settings.results_file)
        try:
            path.with_suffix(".new").write_bytes(msgspec.json.encode(perf))
            path.with_suffix(".new").replace(path)
        except OSError as error:
            self.problem = f"cannot write {path}: {error.strerror}."
