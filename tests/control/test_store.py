import sqlite3

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agent.control.database import open_database
from agent.control.schema import metadata
from agent.control.store import INCIDENT_DAYS, Store
from agent.core.errors import CommandError
from agent.core.report import Report
from tests.control.conftest import report


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "server.db")
    yield store
    store.close()


def add(store, now, **fields):
    store.add([msgspec.convert(report(time=now, **fields), Report)], now)


def test_the_migrations_give_the_schema(tmp_path):
    with open_database(tmp_path / "server.db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_newer_database_is_refused(store, tmp_path):
    with sqlite3.connect(tmp_path / "server.db") as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(CommandError, match="newer enginewatch"):
        Store(tmp_path / "server.db")


def test_stale_data_is_never_green(store):
    add(store, 1000)
    add(store, 1000, worker="dead", status={"health": {"state": "failed"}})
    assert [each.status.health.state for each in store.workers(1010)] == ["ok", "failed"]
    assert [each.status.health.state for each in store.workers(1020)] == ["silent", "failed"]
    assert [each.silent for each in store.workers(1020)] == [True, True]


def test_an_earlier_epoch_returns_once_the_later_one_is_silent(store):
    add(store, 1000)
    add(store, 1001, epoch="second")
    add(store, 1100, sequence=2)
    assert store.worker("box", 1100).epoch == "first"


def test_old_history_and_incidents_are_dropped(store):
    later = 1000 + INCIDENT_DAYS * 86400 + 60
    add(store, 1000, incidents=[{"number": 1, "kind": "oom"}])
    add(store, later, sequence=2, incidents=[{"number": 2, "kind": "cuda"}])
    store.prune(later)
    assert [point.time for point in store.history("box", 9)] == [later]
    assert [incident.kind for incident in store.incidents("box", 9)] == ["cuda"]
