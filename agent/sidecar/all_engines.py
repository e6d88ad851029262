"""`run --all`: a worker for each engine on the host, which comes and goes with its engine."""

import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.errors import CommandError
from agent.host.discovery.scan import Discovery, Engine
from agent.sidecar.loop import Sidecar
from agent.sidecar.settings import Secrets, Settings
from agent.sidecar.systemd import ServiceManager

logger = logging.getLogger(__name__)

_SCAN_INTERVAL = 2.0
# For so long a worker whose engine has ended goes on showing why, and waits for a restart.
_LINGER = 600.0
# An engine whose id depends on the port that it opens has this long to open it.
_WAIT_FOR_PORT = 30.0
_MAX_WORKERS = 64
_STOP_WAIT = 4.5
_ENGINE_FILE = "engine.json"


def settings_for(engine: Engine, settings: Settings) -> Settings:
    """Those that watch a discovered engine. The user's own --engine-url still wins."""
    return replace(
        settings,
        logs=list(engine.logs),
        journal=engine.journal,
        backend=settings.backend or engine.backend,
        engine_url=settings.engine_url or engine.url or "none",
        is_discovered=settings.engine_url is None,
        why_no_log=engine.log_problem,
    )


def _process_of(engine: Engine) -> tuple[int, int]:
    return engine.pid, engine.start_ticks


def _source_of(engine: Engine) -> object:
    return engine.url, engine.logs, engine.journal


class _Worker:
    def __init__(self, engine: Engine, settings: Settings, secrets: Secrets) -> None:
        self.engine = engine
        self.seen_at = time.monotonic()
        self.sidecar = Sidecar(settings, secrets)
        self.thread = threading.Thread(target=self._run, name=engine.id, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self.sidecar.run()
        except Exception:
            logger.exception(
                "A worker stopped because of a bug in enginewatch. Please report this:"
            )


class AllEngines:
    """Other threads may read `sidecars` and `heartbeat`, and call `stop`."""

    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        self._settings = settings
        self._secrets = secrets
        self._folder = Path(settings.state_dir, "engines")
        self._discovery = Discovery()
        self._workers: dict[str, _Worker] = {}
        self._problems: dict[str, str] = {}
        # What each worker's file says that it watches.
        self._stored: dict[str, object] = {}
        self._is_stopping = False
        self.sidecars: list[Sidecar] = []
        self.heartbeat = time.monotonic()

    def stop(self) -> None:
        self._is_stopping = True

    def run(self, manager: ServiceManager) -> None:
        # An engine may have ended while we were down, and its log then has unread lines.
        earlier = self._remembered()
        while not self._is_stopping:
            found = self._find()
            for engine in (earlier | found).values():
                self._follow(engine)
            earlier = {}
            self._retire(found)
            self.sidecars = [worker.sidecar for worker in self._workers.values()]
            due = time.monotonic() + _SCAN_INTERVAL
            while not self._is_stopping and (now := time.monotonic()) < due:
                self.heartbeat = now
                manager.alive(f"watching {len(self.sidecars)} engines")
                time.sleep(0.25)
        manager.stopping()
        for worker in self._workers.values():
            worker.sidecar.stop()
        deadline = time.monotonic() + _STOP_WAIT
        for worker in self._workers.values():
            worker.thread.join(max(0, deadline - time.monotonic()))

    def _find(self) -> dict[str, Engine]:
        """One engine for each worker. In a restart, the old process may still be exiting."""
        # An engine keeps its worker when another that had a claim to its id ends.
        ids = {_process_of(worker.engine): name for name, worker in self._workers.items()}
        found: dict[str, Engine] = {}
        for engine in self._discovery.scan():
            is_young = time.time() - engine.started_at < _WAIT_FOR_PORT
            if engine.supervised or (engine.id_may_change and is_young):
                continue
            name = ids.get(_process_of(engine), engine.stable_id)
            older = found.get(name)
            if older and older.url and not engine.url:
                continue  # the old one still serves
            if older and older.url and older.url != engine.url:
                name = engine.id  # they only look alike
            found[name] = replace(engine, id=name)
        return found

    def _follow(self, engine: Engine) -> None:
        if worker := self._workers.get(engine.id):
            worker.seen_at, old = time.monotonic(), worker.engine
            # A restarted engine has no address until it listens, and most often gets its old one.
            engine = replace(engine, url=engine.url or old.url)
            if _source_of(old) == _source_of(engine) and worker.thread.is_alive():
                worker.engine = engine
                self._remember(engine)
                return
            worker.sidecar.stop(says_goodbye=False)
            worker.thread.join()
            del self._workers[engine.id]
        try:
            self._start(engine)
        except (CommandError, OSError) as error:
            if self._problems.get(engine.id) != (problem := str(error)):
                logger.warning("Cannot watch %s. %s", engine.id, problem)
                self._problems[engine.id] = problem

    def _start(self, engine: Engine) -> None:
        if len(self._workers) >= _MAX_WORKERS:
            raise CommandError(f"One sidecar watches at most {_MAX_WORKERS} engines.")
        self._remember(engine)
        folder = self._folder / engine.id
        name = f"{self._settings.id}-{engine.id}"[-128:]
        settings = replace(settings_for(engine, self._settings), id=name, state_dir=str(folder))
        self._workers[engine.id] = _Worker(engine, settings, self._secrets)
        source = engine.log or engine.journal or "no log"
        logger.info("Worker %s watches process %d (%s).", name, engine.pid, source)

    def _remember(self, engine: Engine) -> None:
        """On a full disk the engine is watched all the same, and the next scan tries again."""
        if self._stored.get(engine.id) != _source_of(engine):
            with contextlib.suppress(OSError):
                (folder := self._folder / engine.id).mkdir(0o700, parents=True, exist_ok=True)
                (folder / _ENGINE_FILE).write_bytes(msgspec.json.encode(engine))
                self._stored[engine.id] = _source_of(engine)

    def _retire(self, found: Mapping[str, Engine]) -> None:
        # An engine that comes back on another port has a new worker, which reads the same log.
        logs_in_use = {(engine.logs, engine.journal) for engine in found.values()} - {((), None)}
        for name, worker in list(self._workers.items()):
            is_replaced = (worker.engine.logs, worker.engine.journal) in logs_in_use
            if name not in found and (is_replaced or time.monotonic() - worker.seen_at > _LINGER):
                worker.sidecar.stop()
                worker.thread.join()
                del self._workers[name]
                self._stored.pop(name, None)
                with contextlib.suppress(OSError):
                    (self._folder / name / _ENGINE_FILE).unlink()
                logger.info("The engine of %s is gone, and is no longer watched.", name)

    def _remembered(self) -> dict[str, Engine]:
        engines = {}
        for path in self._folder.glob(f"*/{_ENGINE_FILE}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                engine = msgspec.json.decode(path.read_bytes(), type=Engine)
                engines[engine.id] = engine
        return engines
