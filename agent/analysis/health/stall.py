"""Decides whether an engine is stalled: clients wait, and nothing moves."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from agent.render.units import duration, plural
from agent.schema.hardware import ProcessTree

# Fewer clients than this may simply have changed their minds.
_DEPARTURES_THAT_COUNT = 3
# Clients may have waited long before they are noticed, and it still takes time to be sure.
_LEAST_WATCH = 10.0
# An engine that uses this many cores is computing, or spinning.
_BUSY_CORES = 0.1
_LONGEST_SILENT_WORK = 900.0
DISK_HINT = "Check the engine's disks and network mounts, and look for GPU errors in dmesg."


class Clients(NamedTuple):
    """What the connections show."""

    waiting: int = 0
    # When the first of them asked, by the monotonic clock.
    since: float | None = None
    # Those that have left without a token since the last look.
    gave_up: int = 0
    has_moved: bool = False


class Signs(NamedTuple):
    has_moved: bool
    # The requests that the engine says are open.
    held: int
    metrics_hang: bool
    clients: Clients
    process: ProcessTree | None
    # How many clients may be waiting while the engine computes with no sign of it.
    silent_clients: float = 0
    slots: int = 1


class StallWatch:
    def __init__(self, stall_after: float) -> None:
        self._after = stall_after
        self._moved_at = self._wanted_at = self._busy_at = self._noticed_at = -math.inf
        self._signs = Signs(False, 0, False, Clients(), None)
        self._now = 0.0
        # Whether a canary could be sent, and whether one is on its way.
        self.has_canary = self.canary_is_open = False
        self.clear(-math.inf)

    def clear(self, now: float) -> None:
        """The engine has shown that it works."""
        self._moved_at = now
        # Since when it has had work and made no progress.
        self.since: float | None = None
        self.is_stalled = False
        self._gave_up = 0
        self._canary_problem: str | None = None

    def resume(self, since: float, now: float) -> None:
        """The sidecar has restarted during a stall."""
        self.since = since
        self.is_stalled = True
        self._wanted_at = now
        self._canary_problem = ""

    def canary_failed(self, problem: str) -> None:
        if self.since is not None:
            self._canary_problem = problem

    @property
    def wants_canary(self) -> bool:
        return self.has_doubt(self._after / 2) and not self._stopped_alone

    @property
    def wants_processes(self) -> bool:
        return self.has_doubt(self._after / 4) or bool(self._stopped)

    @property
    def has_clients(self) -> bool:
        return bool(self._signs.clients.waiting)

    @property
    def has_victims(self) -> bool:
        """The stall is known from clients, and not only from the engine's own routes."""
        is_resumed = self._canary_problem == ""
        return self.is_stalled and bool(self.has_clients or self._gave_up or is_resumed)

    @property
    def reason(self) -> str:
        signs, waited = self._signs, duration(round(self._now - (self.since or 0), 1))
        held = plural(signs.held, "open request")
        waiting = f"{plural(signs.clients.waiting, 'client')} waiting"
        if signs.clients.waiting > signs.held:
            work = f", with {waiting}"
        elif signs.held:
            work = f", with {held}"
        else:
            work = ", with a metrics route that does not answer" * signs.metrics_hang
        details = [f"no progress for {waited}{work}"]
        if self._gave_up:
            details.append(f"{self._gave_up:,} gave up")
        details += filter(None, (self._canary_problem, describe_processes(signs.process)))
        return "; ".join(details)

    def observe(self, signs: Signs, now: float) -> None:
        self._signs = signs
        self._now = now
        if signs.has_moved:
            self.clear(now)
        if signs.process and (signs.process.cpu_cores or 0) >= _BUSY_CORES:
            self._busy_at = now
        if self._is_wanted or signs.clients.gave_up:
            self._wanted_at = now
            self._gave_up += signs.clients.gave_up
            if self.since is None:
                self.since = max(self._moved_at, signs.clients.since or now)
                self._noticed_at = now
        elif self.since is not None and now - self._wanted_at >= self._patience:
            self.clear(now)
        has_watched = now - self._noticed_at >= min(self._after, _LEAST_WATCH)
        is_unsettled = self.canary_is_open and self._canary_problem is None and not self._stopped
        if self.has_doubt(self._after) and has_watched and not is_unsettled:
            self.is_stalled |= not self._may_be_working

    @property
    def _stopped(self) -> list[int]:
        return self._signs.process.stopped if self._signs.process else []

    @property
    def _stopped_alone(self) -> bool:
        """Nobody waits, so the engine is idle and gets no request of ours."""
        return bool(self._stopped) and not (self._signs.held or self._signs.clients.waiting)

    @property
    def _is_wanted(self) -> bool:
        signs = self._signs
        return bool(signs.held or signs.metrics_hang or signs.clients.waiting or self._stopped)

    @property
    def _patience(self) -> float:
        """How long a doubt outlasts the last client. A router sends none to a stalled worker."""
        if self.is_stalled and (self._gave_up or self._canary_problem is not None):
            return math.inf if self.has_canary else self._after
        return self._after / 2 if self._gave_up else 0.0

    def has_doubt(self, seconds: float) -> bool:
        if self.since is None:
            return False
        has_cause = self._is_wanted or self._gave_up >= _DEPARTURES_THAT_COUNT
        return self.is_stalled or (has_cause and self._now - self.since >= seconds)

    @property
    def _may_be_working(self) -> bool:
        """A long prompt, or a long reply that is not streamed, keeps a canary waiting too."""
        signs = self._signs
        if self._stopped or self._gave_up >= _DEPARTURES_THAT_COUNT:
            return False
        if self._now - (self.since or 0) >= max(_LONGEST_SILENT_WORK, self._after):
            return False
        if not 0 < signs.clients.waiting <= signs.silent_clients:
            return False
        if signs.process is None:
            return signs.clients.waiting <= signs.slots
        return self._now - self._busy_at < min(_LEAST_WATCH, self._after / 2) + 1


def describe_processes(process: ProcessTree | None) -> str | None:
    if process and process.stopped:
        return f"process {process.stopped[0]} is stopped"
    if process and process.in_disk_wait:
        return f"process {process.in_disk_wait[0]} is waiting for a disk or a device"
    return None


def hint_for(process: ProcessTree | None) -> str | None:
    if process and process.stopped:
        return resume_hint(process.stopped)
    return DISK_HINT if process and process.in_disk_wait else None


def resume_hint(pids: Iterable[int]) -> str:
    command = f"kill -CONT {' '.join(map(str, pids))}"
    why = "A signal or a debugger has stopped the engine."
    return f"{why} Resume it with '{command}', or restart it."
