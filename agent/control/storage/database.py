"""Opens the server's database, brings it up to date, and hides which kind it is."""

import functools
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from alembic import command
from alembic.config import Config
from alembic.util import CommandError as UnknownRevisionError
from sqlalchemy import URL, Connection, Engine, Insert, Table, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError

from agent.errors import CommandError, UsageError, missing_extra

_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg")
# PostgreSQL has room for some thousands of locks in all, so names share them.
_LOCKS = 2048
_LOCK_ALL = text(
    "SELECT pg_advisory_xact_lock(:space, key) FROM unnest(CAST(:keys AS integer[])) AS key"
)


def sqlite_file(name: str) -> Path | None:
    """The file that a value of --db names. None for a database server."""
    name = name.removeprefix("sqlite:///")
    return None if "://" in name else Path(name)


def open_database(name: str) -> Engine:
    """`name` is a file, a sqlite:/// URL or a postgresql:// URL."""
    file = sqlite_file(name)
    engine = _sqlite(file) if file else _postgresql(name)
    shown = str(file or engine.url.set(query={}))
    try:
        if file:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not file.exists():
                file.touch(0o600)  # it holds tokens
        with engine.begin() as connection:
            lock(connection, "migration")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "agent.control.storage:migrations")
            command.upgrade(config, "head")
    except UnknownRevisionError as error:
        raise CommandError(
            f"{shown} was written by a newer enginewatch. Upgrade, or choose another --db."
        ) from error
    except (OSError, DBAPIError) as error:
        reason = first_line(error) if isinstance(error, DBAPIError) else error.strerror
        # A database server that is down may come up, so that is no mistake in the settings.
        kind = UsageError if file else CommandError
        raise kind(f"Cannot use {shown} as the database: {reason}. Check --db.") from error
    return engine


def first_line(error: DBAPIError) -> str:
    return str(error.orig).partition("\n")[0]


def lock(connection: Connection, space: str, names: Iterable[str] = ("",)) -> None:
    """Against other replicas, until the transaction ends. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        keys = sorted({zlib.crc32(name.encode()) % _LOCKS for name in names})
        connection.execute(_LOCK_ALL, {"space": zlib.crc32(space.encode()) >> 1, "keys": keys})


def upsert(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    keep: tuple[str, ...] = (),
) -> None:
    """All rows have the same columns. One that is there already keeps those in `keep`."""
    if not rows:
        return
    columns = tuple(rows[0])
    changed = tuple(name for name in columns if name not in keep)
    if connection.dialect.name == "sqlite":
        # SQLAlchemy would take longer over each row's values than SQLite takes to store them.
        connection.exec_driver_sql(_sqlite_upsert(table, columns, changed), list(rows))
    else:
        connection.execute(_upsert(connection.dialect.name, table, changed), rows)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def storable(value: str) -> str:
    """PostgreSQL's text cannot hold a NUL."""
    return value.replace("\0", "\N{REPLACEMENT CHARACTER}")


@functools.cache
def _upsert(dialect: str, table: Table, columns: tuple[str, ...]) -> Insert:
    insert = postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)
    changes = {name: insert.excluded[name] for name in columns if not table.c[name].primary_key}
    if not changes:
        return insert.on_conflict_do_nothing()
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)


@functools.cache
def _sqlite_upsert(table: Table, columns: tuple[str, ...], changed: tuple[str, ...]) -> str:
    dialect = sqlite.dialect(paramstyle="named")
    return str(_upsert("sqlite", table, changed).compile(dialect=dialect, column_keys=columns))


def _sqlite(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)))

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Python's own transactions leave out schema changes, so a migration could stop half-way.
        connection.isolation_level = None
        for pragma in (
            "journal_mode = WAL",
            "wal_autocheckpoint = 8000",
            # In KiB, for each connection. Every commit empties the other connections' caches.
            "cache_size = -4000",
            "temp_store = MEMORY",
        ):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _postgresql(name: str) -> Engine:
    try:
        url = make_url(name)
    except (ArgumentError, ValueError):
        url = None
    # The value is not repeated: it may hold a password.
    if url is None or url.drivername not in _POSTGRESQL:
        raise UsageError("--db must be a SQLite file, a sqlite:/// URL or a postgresql:// URL.")
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            # A pooler such as PgBouncer gives each transaction whichever session is free, so
            # nothing may be kept in a session: no prepared statement, and no setting.
            connect_args={"connect_timeout": 10, "prepare_threshold": None},
        )
    except ImportError as error:
        raise missing_extra("PostgreSQL", "postgres") from error

    @event.listens_for(engine, "begin")
    def configure(connection: Connection) -> None:
        # A replica that freezes must not keep its locks from the others.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '15s'")

    return engine
