"""Everything that a sidecar keeps, in one SQLite file that changes in one transaction."""

import contextlib
import logging
import sqlite3
from collections.abc import Mapping
from pathlib import Path

import msgspec

from agent.analysis.capacity.traffic import TrafficFit
from agent.analysis.checks.baseline import Baseline
from agent.analysis.traffic.usage import UsageMeter
from agent.errors import CommandError
from agent.reading.engine_state import EngineState
from agent.schema.calibration import Calibration
from agent.schema.health import Health
from agent.schema.report import Report
from agent.tail.source import Place

logger = logging.getLogger(__name__)

# Raise this with any change that an older release would misread, and migrate in `load`.
FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE checkpoint (key INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE outbox (key INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE calibrations (key TEXT PRIMARY KEY, body BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
PRAGMA journal_mode = WAL;
"""


class Attempts(msgspec.Struct):
    """The outcome of earlier calibration attempts."""

    # The engine start that the next two are about.
    start: int = 0
    sent: int = 0
    gave_up: str | None = None
    # How often the engine died under calibration, by fingerprint.
    deaths: dict[str, int] = {}
    # The control server's last request to recalibrate, and whether it is still to be met.
    last_request: str | None = None
    is_asked: bool = False


class Rewind(msgspec.Struct):
    """Where to find again the pieces of a line that a runtime split. They may hold a prompt."""

    place: Place
    lines: int = 0


class Trouble(msgspec.Struct):
    """A state that needs action. The times are Unix times."""

    health: Health
    # The start of the engine that it is about.
    start: int
    since: float | None
    seen: float
    # A limit is missed, or most requests fail.
    is_of_traffic: bool = False


class Checkpoint(msgspec.Struct, kw_only=True):
    worker: str
    epoch: str
    sequence: int = 0
    engine: EngineState = msgspec.field(default_factory=EngineState, name="fold")
    # Untyped here, so that a parser whose state has changed costs nothing else.
    parsers: dict[str, object] = {}
    place: Place = msgspec.field(default_factory=Place)
    rewind: Rewind | None = None
    attempts: Attempts = msgspec.field(default_factory=Attempts)
    baseline: Baseline = msgspec.field(default_factory=Baseline)
    traffic_fit: TrafficFit = msgspec.field(default_factory=TrafficFit)
    trouble: Trouble | None = None
    usage: UsageMeter = msgspec.field(default_factory=UsageMeter)


_TABLES = {"checkpoint": Checkpoint, "outbox": Report, "calibrations": Calibration}


class Stored(msgspec.Struct):
    checkpoint: Checkpoint | None = None
    outbox: dict[int, bytes] = {}
    calibrations: dict[str, bytes] = {}


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "state.db"
        self._connection: sqlite3.Connection | None = None
        # What each table holds, so that a commit writes only the difference.
        self._written: dict[str, dict[int | str, bytes]] = {}

    def load(self) -> Stored:
        try:
            try:
                return self._read()
            except sqlite3.OperationalError:
                raise  # the disk or the permissions, not the file's content
            except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
                aside = self._set_aside()
                logger.warning(
                    "%s is damaged (%s). It was moved to %s, and the log will be read again.",
                    *(self._path, error, aside),
                )
                return self._read()
        except (sqlite3.Error, OSError) as error:
            raise CommandError(f"Cannot use {self._path}: {error}. Check --state-dir.") from error

    def commit(
        self, checkpoint: Checkpoint, outbox: Mapping[int, bytes], calibrations: Mapping[str, bytes]
    ) -> None:
        """Raises sqlite3.Error or OSError, and then nothing has changed."""
        tables: dict[str, dict[int | str, bytes]] = {
            "checkpoint": {0: msgspec.json.encode(checkpoint)},
            "outbox": dict(outbox.items()),
            "calibrations": dict(calibrations.items()),
        }
        with self._connection or self._create() as connection:
            for table, rows in tables.items():
                written = self._written[table]
                gone = [(key,) for key in written if key not in rows]
                changed = [row for row in rows.items() if written.get(row[0]) != row[1]]
                if gone:
                    connection.executemany(f"DELETE FROM {table} WHERE key = ?", gone)
                if changed:
                    connection.executemany(f"REPLACE INTO {table} VALUES (?, ?)", changed)
        self._written = tables

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _read(self) -> Stored:
        self._written = {table: {} for table in _TABLES}
        if not self._path.exists():
            return Stored()  # the first commit makes it, when the disk has room
        try:
            return self._read_tables(self._connect())
        except sqlite3.OperationalError:
            # On a full disk there is no room for the index that readers share.
            self.close()
            return self._read_tables(self._connect("PRAGMA locking_mode = EXCLUSIVE"))

    def _read_tables(self, connection: sqlite3.Connection) -> Stored:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise CommandError(
                f"{self._path} was written by a newer enginewatch (format {version}, and this one "
                f"reads {FORMAT_VERSION}). Upgrade, or choose another --state-dir."
            )
        if version == 0 or connection.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is empty" if version == 0 else "its pages are broken")
        rows = {
            table: dict(connection.execute(f"SELECT key, body FROM {table} ORDER BY key"))
            for table in _TABLES
        }
        for table, shape in _TABLES.items():
            for body in rows[table].values():
                msgspec.json.decode(body, type=shape)
        self._written = {table: dict(content) for table, content in rows.items()}
        body = rows["checkpoint"].get(0)
        checkpoint = msgspec.json.decode(body, type=Checkpoint) if body is not None else None
        return Stored(checkpoint, rows["outbox"], rows["calibrations"])

    def _connect(self, *pragmas: str) -> sqlite3.Connection:
        # `run --all` opens it on one thread, and then hands it to the worker's own.
        connection = self._connection = sqlite3.connect(self._path, check_same_thread=False)
        # A power cut may undo the last commits, but whole: their lines are then read again.
        for pragma in (*pragmas, "PRAGMA synchronous = NORMAL", "PRAGMA cache_size = 64"):
            connection.execute(pragma)
        return connection

    def _create(self) -> sqlite3.Connection:
        """Under another name first, so that a state file without tables is always damage."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the disk may have been full
        draft = self._path.with_suffix(".new")
        for leftover in (draft, *self._path.parent.glob(f"{self._path.name}-*")):
            leftover.unlink(missing_ok=True)  # SQLite would apply an old log to the new file
        draft.touch(0o600)
        with contextlib.closing(sqlite3.connect(draft)) as connection:
            connection.executescript(_SCHEMA)
        draft.replace(self._path)
        return self._connect()

    def _set_aside(self) -> Path:
        self.close()
        aside = self._path.with_suffix(".damaged")
        for ending in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{ending}").replace(f"{aside}{ending}")
        return aside
