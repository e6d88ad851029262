"""A released database is upgraded with nothing lost, also if the upgrade is killed."""

import re
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, make_url

from agent.control.incidents import listing
from agent.control.storage import rollups, series, workers
from agent.control.storage.database import open_database
from agent.control.storage.migrations import versions
from agent.control.surveyor import Surveyor
from tests.test_formats import FORMATS

# It dies at the last statement of the last revision, with all the others already executed.
KILLED_UPGRADE = """
import os, signal, sys
from sqlalchemy import Engine, event
from agent.control.storage.database import open_database

@event.listens_for(Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if "CREATE TABLE outages" in statement:
        os.kill(os.getpid(), signal.SIGKILL)

open_database(sys.argv[1])
"""


def contents(engine):
    (metadata := MetaData()).reflect(engine)
    with engine.connect() as connection:
        return {
            name: sorted(map(dict, connection.execute(table.select()).mappings()), key=str)
            for name, table in metadata.tables.items()
        }


@pytest.fixture
def released(database_name):
    """The rows of the released sample, in a database of revision 0002 of either kind."""
    sample = sqlite3.connect(":memory:")
    sample.executescript((FORMATS / "server-0002.sql").read_text())
    sample.executescript("UPDATE epochs SET retired = 5")
    rows = contents(create_engine("sqlite://", creator=lambda: sample))
    is_url = "://" in database_name
    engine = create_engine(
        make_url(database_name).set(drivername="postgresql+psycopg")
        if is_url
        else f"sqlite:///{database_name}"
    )
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "agent.control.storage:migrations")
        command.upgrade(config, "0002")
        (metadata := MetaData()).reflect(connection)
        for name, table in metadata.tables.items():
            if rows[name] and name != "alembic_version":
                connection.execute(table.insert(), rows[name])
    yield engine
    engine.dispose()


def test_an_upgrade_that_is_killed_changes_nothing_and_the_next_loses_nothing(
    released, database_name
):
    before = contents(released)
    killed = subprocess.run([sys.executable, "-c", KILLED_UPGRADE, database_name])
    assert killed.returncode == -signal.SIGKILL
    assert contents(released) == before
    upgraded = open_database(database_name)
    after = contents(upgraded)
    after["workers"][0] |= after["statuses"][0]  # the status has moved to a table of its own
    for name in before.keys() - {"alembic_version"}:
        kept = [{key: row[key] for key in before[name][0]} for row in after[name]]
        assert sorted(kept, key=str) == before[name]
    now = before["workers"][0]["last_seen"] + 3600
    with upgraded.begin() as connection:
        assert list(workers.retired(connection, now)) == ["sim-box"]
        (group,) = listing.by_cause_since(connection, 0, now)
        assert group.cause == "oom: CUDA out of memory. Tried to allocate #."
        assert any(not rollups.advance(connection, now) for _ in range(9))
        assert len(series.read(connection, "worker", "sim-box", 2 * 86400, now, 7).samples) == 1
    upgraded.dispose()


def test_a_worker_from_before_revision_0007_is_still_surveyed_and_alerted_on(
    released, database_name
):
    with released.begin() as connection:
        connection.exec_driver_sql("UPDATE epochs SET retired = NULL")
    upgraded = open_database(database_name)
    with upgraded.begin() as connection:
        now = connection.exec_driver_sql("SELECT last_seen FROM workers").scalar()
        assert list(workers.due(connection, now, 86400)) == ["sim-box"]
        (model,) = Surveyor().take(connection, now).models.values()
        assert model.weights == {"sim-box": 0}
    upgraded.dispose()


def test_no_revision_imports_code_that_may_change():
    revisions = list(Path(versions.__file__).parent.glob("r*.py"))
    assert revisions
    for revision in revisions:
        assert not re.search(r"(from|import) (agent|parsers)\b", revision.read_text()), revision
