"""The thread that owns the status. It reads the log and never waits for the network."""

import contextlib
import queue
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from agent import __version__
from agent.analysis.health.stall import describe_processes, hint_for
from agent.analysis.health.timers import HealthTimers
from agent.analysis.health.verdict import HealthInputs, evaluate, of_this_start
from agent.reading.inputs import IncidentsSeen, TotalsShown
from agent.schema.health import Health, HealthState
from agent.schema.report import Command, Report
from agent.schema.status import LiveStatus
from agent.sidecar import blind_spots
from agent.sidecar.calibration.calibrator import Calibrator
from agent.sidecar.client_watch import ClientWatch
from agent.sidecar.collectors.canary import Canary
from agent.sidecar.collectors.engine_watch import EngineWatch
from agent.sidecar.collectors.hardware_sampler import HardwareSampler
from agent.sidecar.collectors.prober import Prober
from agent.sidecar.collectors.schedule import ProbeResult
from agent.sidecar.gpu_faults import GpuFaults
from agent.sidecar.log_input import LogInput, Read
from agent.sidecar.metrics import Snapshot
from agent.sidecar.own_load import OwnLoadWatch
from agent.sidecar.settings import Secrets, Settings
from agent.sidecar.sinks.registry import OpenSinks, open_sinks
from agent.sidecar.state.store import StateStore
from agent.sidecar.state.trouble_memory import TroubleMemory
from agent.sidecar.status_logger import StatusLogger
from agent.sidecar.systemd import ServiceManager
from agent.sidecar.traffic_watch import TrafficWatch
from parsers.events import Load

_POLL_INTERVAL, _IDLE_POLL_INTERVAL = 0.25, 2.5
_COMMIT_INTERVAL, _LONGEST_IDLE_DELAY = 1.0, 5.0
# Together well under the 5 s that a stop may take.
_LAST_READ, _LAST_REPORT = 1.0, 2.5


class Preview(NamedTuple):
    report: Report
    probe: ProbeResult | None
    source_problems: list[str]
    blind_spots: list[str]


class Sidecar:
    """Other threads may read `snapshot` and `heartbeat`, and call `stop`."""

    def __init__(
        self, settings: Settings, secrets: Secrets, open_sinks: OpenSinks = open_sinks
    ) -> None:
        self._settings = settings
        # Unlike an Event, this may be used from a signal handler.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = self._log_is_complete = False
        self._store = store = StateStore(settings)
        self._state = store.checkpoint.engine
        self._log = LogInput(settings, store, self._wake)
        prober = self._prober = Prober(settings, secrets.engine_api_key, self._wake)
        self._engine = EngineWatch(settings, prober, self._log.reader)
        self._hardware = HardwareSampler(settings, self._wake)
        self._calibrator = Calibrator(settings, store)
        self._timers = HealthTimers(settings.stuck_after, settings.stall_after)
        self._canary = Canary(settings, self._state, self._timers.stall, self._wake)
        self._own_load = OwnLoadWatch(self._state, self._engine, self._canary)
        self._clients = ClientWatch(settings, self._log.reader)
        self._troubles = TroubleMemory(store.checkpoint, settings.window)
        self._traffic = TrafficWatch(settings, self._log.reader, store.checkpoint)
        self._has_read_history, self._says_goodbye = False, True
        # The engine's state is still that of an old part of the log.
        self._is_in_the_past = self._was_behind = False
        self._gpu_faults = GpuFaults(self._state, self._hardware)
        self._sinks = open_sinks(settings, secrets, store, self._calibrator, self._wake)
        self._log.reader.listener = next(filter(None, (s.listener for s in self._sinks)), None)
        self._status_logger = StatusLogger(f"{self.worker}: " * settings.watches_all)
        self._inputs = HealthInputs(timers=self._timers, catching_up=True)
        self.heartbeat = self._committed_at = self._reported_at = time.monotonic()
        self._committed: object = None
        self._reported: object = None
        self._has_changes = True
        self._commit(self.heartbeat, report=False)

    @property
    def worker(self) -> str:
        return self._store.checkpoint.worker

    def stop(self, *, log_is_complete: bool = False, says_goodbye: bool = True) -> None:
        self._says_goodbye = says_goodbye
        self._log_is_complete |= log_is_complete
        self._stopping |= not log_is_complete
        self._wake()

    def preview(self, seconds: float) -> Preview:
        """Instead of `run`: the report that it would send once it has a verdict."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._step().is_current and not self._inputs.probe_pending:
                break
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=0.05)
        status = self._commit(time.monotonic(), report=False)
        self._close()
        report = self._store.next_report(status)
        return Preview(report, self._engine.probe, self._log.source.problems, self._blind_spots())

    def run(self, manager: ServiceManager | None = None) -> bool:
        """True if it ended because the log did."""
        manager = manager or ServiceManager()  # which is silent, since the first took the socket
        while not self._stopping:
            manager.alive(self.snapshot.health)
            # Taken before the read: the log is complete only if that read finds its end.
            log_is_complete = self._log_is_complete
            read = self._step()
            if not read.is_behind and (log_is_complete or self._log.source.ended):
                break
            with contextlib.suppress(queue.Empty):
                pause = self._pause(read)
                self._wakes.get(timeout=min(pause, manager.interval or pause))
                while True:
                    self._wakes.get_nowait()
        if not self._settings.supervised:  # there the service is the engine's parent
            manager.stopping()
        self._finish(log_ended=(log_ended := not self._stopping))
        return log_ended

    def _step(self) -> Read:
        """Each stage takes what it depends on as an argument."""
        read = self._log.read(_POLL_INTERVAL)
        now = self.heartbeat = time.monotonic()
        probe = self._engine.update(read, is_blind=bool(self._timers.blindness))
        is_under_test = self._inputs.calibrating or self._timers.stall.wants_processes
        is_under_test |= self._clients.has_gone_quiet
        self._hardware.aim(probe.process if probe else None, is_under_test=is_under_test)
        is_pending = self._engine.pending or self._hardware.pending
        gpus = self._hardware.latest.gpus or []
        if self._calibrator.running or (read.is_current and not is_pending):
            self._calibrator.step(probe, gpus, self._commands(), now)
        is_calibrating = self._calibrator.running or self._calibrator.awaits_server
        # What is over raises no alarm.
        if not read.is_history:
            may_ask = read.is_current and not is_calibrating
            self._watch_clients(probe, now, may_ask=may_ask, is_pending=is_pending)
            for sink in self._sinks:
                sink.update(now)
        self._inputs = HealthInputs(
            timers=self._timers,
            source_problem=next(iter(self._log.source.problems), None),
            catching_up=read.is_history,
            early_verdict=self._engine.early_verdict,
            probe_pending=is_pending,
            probe_problem=probe.problem if probe else None,
            calibrating=is_calibrating or (self._inputs.calibrating and self._engine.is_refreshing),
            canary_problem=self._canary.problem,
            degradation=self._gpu_faults.update() or self._traffic.traffic.degradation,
            probe_hangs=bool(probe and probe.hangs),
            has_log=self._settings.has_log,
            unseen=blind_spots.unseen(self._state, self._clients.obstacle),
            process_problem=describe_processes(self._hardware.latest.process),
        )
        # One slow turn may have read all of a short log.
        is_far_behind, self._was_behind = read.is_behind and self._was_behind, read.is_behind
        self._is_in_the_past = read.is_history and bool(is_far_behind or self._engine.early_verdict)
        self._commit_if_due(now)
        return read

    def _watch_clients(
        self, probe: ProbeResult | None, now: float, *, may_ask: bool, is_pending: bool
    ) -> None:
        clients, timers, hardware = self._clients, self._timers, self._hardware.latest
        if self._canary.step(probe, now, may_send=may_ask and self._own_load.may_cut):
            clients.note_engine_answers()
        was_calibrating = self._state.own_load.is_calibrating
        if not was_calibrating:  # else this turn's lines are the last of that calibration's
            self._own_load.update(now, is_calibrating=self._calibrator.running)
        clients.update(probe, self._calibrator.sent, now)
        if was_calibrating:
            self._own_load.update(now, is_calibrating=self._calibrator.running)
        self._prober.sees_queue = clients.obstacle is None
        self._traffic.update(
            probe,
            hardware.gpus or [],
            now,
            timed=clients.timed,
            may_cut=self._own_load.may_cut,
            is_pending=is_pending,
        )
        if not self._has_read_history:
            self._has_read_history = True
            limits = self._traffic.traffic.limits
            self._troubles.hand_back(timers, limits, self._log.last_progress, now)
        scrape, hangs = (probe.scrape, probe.scrape_hangs) if probe else (None, False)
        timers.observe(
            self._state, scrape, hangs, now, clients.clients, hardware.process, clients.steps
        )

    @property
    def _is_settled(self) -> bool:
        return not (self._inputs.catching_up or self._inputs.probe_pending)

    @property
    def _is_idle(self) -> bool:
        recent = self._traffic.traffic.recent
        return self._state.phase == "ready" and not (recent and recent.arrivals_per_second)

    @property
    def _health(self) -> Health:
        health = evaluate(self._state, self._inputs)
        return health if self._is_settled else self._troubles.carry(health)

    def _finish(self, *, log_ended: bool) -> None:
        self._calibrator.stop()
        is_history = self._log.read(_LAST_READ).is_history and not log_ended
        self._inputs = replace(self._inputs, calibrating=False, catching_up=is_history)
        now = time.monotonic()
        for sink in () if is_history else self._sinks:
            sink.update(now, is_last=log_ended)
        self._traffic.traffic.watch.end_run()
        self._store.is_leaving = self._says_goodbye
        status = self._commit(now, report=True)
        for sink in self._sinks:
            sink.flush(now + _LAST_REPORT - time.monotonic())
        self._store.commit()
        self._close()
        self._status_logger.update(replace(status, warnings=self._warnings()), not is_history)

    def _close(self) -> None:
        for part in (self._log, self._engine, self._clients, self._hardware, self._store):
            part.close()

    def _wake(self) -> None:
        self._wakes.put(None)

    def _commands(self) -> list[Command] | None:
        each_sink = [sink.commands for sink in self._sinks]
        return None if None in each_sink else [each for some in each_sink for each in some or ()]

    def _pause(self, read: Read) -> float:
        """Waking up is most of what an idle sidecar costs."""
        if read.is_behind:
            return 0
        inputs, settings, now = self._inputs, self._settings, time.monotonic()
        is_busy = inputs.catching_up or inputs.probe_pending or inputs.calibrating
        is_busy |= self._engine.suspects_a_death and self._state.phase == "ready"
        is_busy |= self._clients.is_active or not self._own_load.may_cut
        if not read.will_wake or is_busy or any(sink.is_waiting for sink in self._sinks):
            return _POLL_INTERVAL
        due = [
            self._reported_at + settings.interval - now,
            settings.stall_after / 4,
            settings.stuck_after / 4,
        ]
        # An interval without traffic can end at the next turn, whenever that is.
        if not self._is_idle and (interval_ends_in := self._traffic.due_in) is not None:
            due.append(interval_ends_in)
        if self._has_changes:
            due.append(self._committed_at + _COMMIT_INTERVAL - now)
        return max(0.01, min(_IDLE_POLL_INTERVAL, *due))

    def _commit_if_due(self, now: float) -> None:
        state, inputs, calibrator = self._state, self._inputs, self._calibrator
        health, run = self._health, state.run
        settled = not (
            health.state == HealthState.UNKNOWN and (inputs.catching_up or inputs.probe_pending)
        )
        # What is sent at once. History and a verdict that is about to change are no news.
        kind = state.failure and state.failure.kind
        traffic = self._traffic.traffic
        findings = [each.id for each in traffic.watch.findings]
        headline: object = (state.phase, health.state, kind, calibrator.shown, findings)
        if inputs.catching_up:
            headline = (health.state,)
        is_news = settled and headline != self._reported
        report = is_news or now - self._reported_at >= self._settings.interval
        # While an engine is idle, the lines of our probes and the passing time wait for a report.
        can_wait = self._is_idle and self._settings.interval <= _LONGEST_IDLE_DELAY
        routine = None if can_wait else (state.lines, traffic.recent)
        content = (
            (routine, self._log.reader.telling_lines, run.engine_version, run.model),
            (health, self._warnings(), state.shown_requests, run.load, run.baseline),
            (calibrator.note, calibrator.holds_readiness(now), self._hardware.pending),
        )
        self._has_changes = content != self._committed
        if report or (self._has_changes and now - self._committed_at >= _COMMIT_INTERVAL):
            self._status_logger.update(self._commit(now, report=report), settled)
            self._committed, self._has_changes = content, False
            if report:
                self._reported, self._reported_at = headline, now

    def _commit(self, now: float, *, report: bool) -> LiveStatus:
        """Nothing is shown or sent before it is stored."""
        self._state.apply(IncidentsSeen(time.time(), historical=False))
        self._state.apply(TotalsShown())
        self._log.save()
        status = self._status(now)
        for sink in self._sinks:
            sink.prepare(status if report else None)
        self._store.commit()
        for sink in self._sinks:
            sink.committed()
        self._committed_at, self.snapshot = now, self._snapshot(status, now)
        return status

    def _status(self, now: float) -> LiveStatus:
        settings, calibrator, logged = self._settings, self._calibrator, self._state.status()
        traffic, estimator = self._traffic.traffic, self._traffic.estimator
        if self._is_in_the_past:
            logged = replace(logged, phase="unknown", failure=None, load=Load())
        estimator.update(calibrator.current, traffic.recent, is_usual=traffic.watch.is_quiet)
        findings = (self._gpu_faults.of_engine, *traffic.watch.findings, self._gpu_faults.of_host)
        health, process = self._health, self._hardware.latest.process
        if self._is_settled:
            is_of_traffic = health.reason == traffic.degradation
            self._troubles.update(health, self._timers, now, is_of_traffic=is_of_traffic)
        return LiveStatus(
            **asdict(logged),
            **self._hardware.latest._asdict(),
            id=self.worker,
            agent_version=__version__,
            labels=settings.labels,
            gpu_probes=settings.gpu_probes,
            price_per_hour=settings.price_per_hour,
            advertise_url=settings.advertise_url,
            load_is_calibration=calibrator.may_be_the_load(now),
            last_request=self._store.checkpoint.attempts.last_request,
            health=health,
            health_since=self._troubles.since(health),
            health_hint=hint_for(process)
            if health.state in (HealthState.STALLED, HealthState.UNREACHABLE)
            else None,
            catching_up=self._inputs.catching_up,
            calibration=calibrator.shown,
            calibration_note=calibrator.note,
            sources=self._state.sources(logged),
            warnings=self._warnings(),
            recent=traffic.recent,
            last_minute=traffic.last_minute,
            findings=[finding for finding in findings if finding],
            estimate=estimator.estimate,
            estimate_note=estimator.note,
            fails_most_requests=traffic.fails_most_requests,
        )

    def _snapshot(self, status: LiveStatus, now: float) -> Snapshot:
        state, health, probe = self._state, status.health.state, self._engine.probe
        # A launch script's chatter can make us blind before there is any engine.
        is_up = (
            state.phase == "ready" or bool(probe and not probe.problem) or health == HealthState.OK
        )
        # Between two crashes the engine serves, and traffic must be able to show that it is mended.
        present = (
            of_this_start(state, self._inputs).state
            if health == HealthState.CRASH_LOOPING
            else health
        )
        return Snapshot(
            status=msgspec.json.encode(status),
            histograms=msgspec.json.encode((state.histograms, state.scraped_histograms)),
            settled_errors=dict(state.faults.settled),
            most_finished=state.most_finished,
            most_arrivals=state.ledger.most_arrivals,
            ready=present.traits.is_serving and is_up and not self._calibrator.holds_readiness(now),
            health=health,
            unsent_reports=len(self._store.unsent_reports),
        )

    def _warnings(self) -> list[str]:
        unsent = (problem for sink in self._sinks for problem in sink.problems)
        probe, settings = self._engine.probe, self._settings
        own = [self._store.problem, self._calibrator.warning, self._canary.warning]
        own.append(probe.warning if probe else None)
        own += self._log.rulebook.warnings
        own.append(blind_spots.without_log(settings))
        own += self._blind_spots()
        return [*self._log.source.problems, *unsent, *filter(None, own)]

    def _blind_spots(self) -> list[str]:
        if self._state.phase != "ready" or not self._is_settled:
            return []
        probe, obstacle = self._engine.probe, self._clients.obstacle
        return list(blind_spots.while_serving(self._settings, self._log.reader, probe, obstacle))
