"""Opens the server's database and brings it up to date."""

import sqlite3
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError as UnknownRevisionError
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from agent.core.errors import CommandError, UsageError


def open_database(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)))
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # it holds tokens
        with engine.begin() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "agent.control:migrations")
            command.upgrade(config, "head")
    except UnknownRevisionError as error:
        raise CommandError(
            f"{path} was written by a newer enginewatch; upgrade, or choose another --db."
        ) from error
    except (OSError, DBAPIError) as error:
        reason = error.orig if isinstance(error, DBAPIError) else error.strerror
        raise UsageError(f"cannot use {path} as the database: {reason}; check --db.") from error
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # Python's own transactions leave out schema changes, so a migration could stop half-way.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")


def _begin(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN")
