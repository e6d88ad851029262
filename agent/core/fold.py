"""Folds events into an engine's status."""

from typing import Literal

import msgspec
from msgspec.structs import asdict

from agent.core.faults import Faults
from agent.core.histogram import Histogram
from agent.core.status import CurrentLoad, Failure, Latencies, Limits, Lines, Requests, Status
from agent.core.timeline import Timeline
from parsers import events
from parsers.events import Diagnosis, Event, Setting

Phase = Literal["unknown", "loading", "ready", "failed", "stopped"]


class Life(msgspec.Struct):
    """What is known of the engine's latest start."""

    version: str | None = None
    model: str | None = None
    port: int | None = None
    settings: dict[str, Setting] = {}
    capacity: Limits = msgspec.field(default_factory=Limits)
    load: CurrentLoad = msgspec.field(default_factory=CurrentLoad)
    timeline: Timeline = msgspec.field(default_factory=Timeline)
    # We launched it, and its own first line has yet to come.
    unannounced: bool = False
    served: bool = False
    ready_line_seen: bool = False
    accepted: int = 0
    ended: int = 0

    @property
    def requests(self) -> int:
        """Some logs show a request when it begins, others only when it ends."""
        return max(self.accepted, self.ended)


class Fold(msgspec.Struct):
    """Part of the checkpoint: a renamed or removed field needs a migration."""

    backend: str | None = None
    phase: Phase = "unknown"
    starts: int = 0
    life: Life = msgspec.field(default_factory=Life)
    requests: Requests = msgspec.field(default_factory=Requests)
    histograms: dict[str, Histogram] = {}
    faults: Faults = msgspec.field(default_factory=Faults)
    lines: Lines = msgspec.field(default_factory=Lines)
    # Rises with each step of a start, so that a clock outside can tell when it is stuck.
    progress: int = 0

    def apply(self, event: Event) -> None:
        life = self.life
        match event:
            case events.Finished():
                self._finished(event)
            case events.Accepted():
                life.accepted += 1
            case events.Load():
                life.load = CurrentLoad(**asdict(event))
            case events.Rejected():
                life.ended += 1
                self.faults.count(event.kind)
            case events.Error():
                self._error(event)
            case events.Starting():
                self._start(event.time)
            case events.Reloading():
                self.faults.retry()
                self.progress += 1
                # After a failure, only a load that succeeds is news.
                self.phase = "failed" if self.phase == "failed" else "loading"
            case events.Stage() if self.phase in ("unknown", "loading"):
                self.phase = "loading"
                self.progress += life.timeline.enter(event)
            case events.Described():
                self._described(event)
            case events.Capacity():
                life.capacity = Limits(**asdict(event))
            case events.Ready():
                self._ready(event)
            case events.Stopped():
                self._end("failed" if self.phase == "failed" else "stopped")

    def launched(self) -> None:
        self.life.unannounced = False
        self._start(None)
        self.life.unannounced = True

    def exited(self, diagnosis: Diagnosis, *, requested: bool, succeeded: bool) -> None:
        """The engine's process is gone. Unless it was asked to go or said so, that is a failure."""
        # llama.cpp prints its stop line on a failed start too.
        said_so = self.phase == "stopped" and (self.life.served or succeeded)
        if self.phase != "failed" and (requested or said_so):
            self._end("stopped")
        else:
            self.faults.add(None, diagnosis, fatal=True)
            self._end("failed")
        self.faults.settle()

    @property
    def failure(self) -> Failure | None:
        if self.phase != "failed" or self.faults.current is None:
            return None
        incident = self.faults.current.incident
        return Failure(incident.kind, incident.message, incident.hint, incident.evidence)

    def status(self) -> Status:
        """Shares parts with the fold: encode it before the next event."""
        life = self.life
        return Status(
            backend=self.backend,
            engine_version=life.version,
            model=life.model,
            phase=self.phase,
            starts=self.starts,
            startup=life.timeline.startup,
            capacity=life.capacity,
            load=life.load,
            requests=self.requests,
            latency=Latencies(**{name: each.summary() for name, each in self.histograms.items()}),
            errors=self.faults.totals,
            failure=self.failure,
            lines=self.lines,
            settings=life.settings,
        )

    def _finished(self, event: events.Finished) -> None:
        totals = self.requests
        if not event.repeat:
            self.life.ended += 1
            totals.finished = (totals.finished or 0) + 1
        if event.prompt_tokens is not None:
            totals.prompt_tokens = (totals.prompt_tokens or 0) + event.prompt_tokens
        if event.output_tokens is not None:
            totals.output_tokens = (totals.output_tokens or 0) + event.output_tokens
        for name in Latencies.__struct_fields__:
            if (seconds := getattr(event, name)) is not None:
                if name not in self.histograms:
                    self.histograms[name] = Histogram()
                self.histograms[name].observe(seconds)
        if self.faults.current is not None and self.phase == "ready":
            self.faults.settle()  # the engine has survived it

    def _error(self, event: events.Error) -> None:
        self.faults.add(event.incident, event.diagnosis, fatal=event.fatal)
        if event.fatal:
            self.life.timeline.end_stage(event.time)
            self._end("failed")

    def _start(self, time: float | None) -> None:
        if not self.life.unannounced:
            self.starts += 1
        self.faults.close()
        self.phase, self.life = "loading", Life(timeline=Timeline(began=time))
        self.progress += 1

    def _described(self, event: events.Described) -> None:
        life = self.life
        life.model = event.model or life.model
        life.version = event.version or life.version
        life.port = event.port or life.port
        if event.settings is not None:
            life.settings = event.settings
        for total in event.counts:
            setattr(self.requests, total, getattr(self.requests, total) or 0)

    def _ready(self, event: events.Ready) -> None:
        life = self.life
        self.faults.close()
        self.phase, life.served, life.unannounced = "ready", True, False
        life.ready_line_seen |= not event.implied
        # A first request may come hours after the engine was ready.
        life.timeline.finish(None if event.implied else event.time)

    def _end(self, phase: Phase) -> None:
        self.phase = phase
        self.life.timeline.end_stage(None)
        self.life.load = CurrentLoad()
        self.life.unannounced = False
