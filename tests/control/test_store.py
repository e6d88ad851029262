import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from agent.control.storage import history, retirement, workers
from agent.control.storage.database import open_database
from agent.control.storage.retention import INCIDENT_DAYS, prune
from agent.control.storage.schema import metadata
from agent.errors import CommandError
from agent.schema.hardware import Host
from agent.schema.health import Health, HealthState
from agent.schema.problems import Incident
from agent.schema.status import StageTime, Startup
from parsers.events import Load
from tests.control.reports import OOM, OUTPUT_TOKENS, not_serving, serving, traffic


def test_the_migrations_give_the_schema(database):
    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_newer_database_is_refused(database, database_name):
    with database.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(CommandError, match="newer enginewatch"):
        open_database(database_name)


def test_stale_data_is_never_green(store):
    store.add(1000, status=serving(load=Load(running=3)))
    store.add(1000, worker="wrecked", status=not_serving(health=Health(HealthState.FAILED)))
    fresh, stale = (store.fleet(now).values() for now in (1010, 1020))
    assert [(view.health.state, view.load.running) for view in fresh] == [
        ("ok", 3),
        ("failed", None),
    ]
    assert [(view.health.state, view.load.running) for view in stale] == [
        ("silent", None),
        ("failed", None),
    ]
    assert [view.silent for view in stale] == [True, True]


def test_an_earlier_epoch_returns_once_the_later_one_is_silent(store):
    store.add(1000)
    store.add(1001, epoch="second")
    store.add(1100)
    (worker,) = store.do(workers.load_full, list(store.fleet(1100).values()))
    assert worker.epoch == "first"
    assert worker.first_seen == 1000
    assert worker.duplicate_id is False


def test_two_live_workers_with_one_id_are_flagged_and_not_merged(store):
    store.add(1000, status=serving(100))
    store.add(1002, epoch="second", status=serving(200))
    store.add(1003, time=1001)
    assert not store.fleet(1003)["worker"].duplicate_id  # that one was merely late
    store.add(1005, status=serving(100))
    view = store.fleet(1005)["worker"]
    assert view.duplicate_id is True
    assert view.calibration.rate == 200
    store.add(1030, epoch="second")
    assert not store.fleet(1030)["worker"].duplicate_id


@pytest.mark.parametrize(
    ("time", "host", "flagged"), [(1001, "b", True), (999, "b", False), (1001, "a", False)]
)
def test_workers_cloned_with_their_state_are_flagged_too(store, time, host, flagged):
    store.add(1000, sequence=5, status=not_serving(host=Host(name="a")))
    store.add(1001, sequence=4, time=time, status=not_serving(host=Host(name=host)))
    assert store.fleet(1001)["worker"].duplicate_id == flagged


def test_calibration_is_no_demand(store):
    def view_after(now, **fields):
        load = Load(running=7, output_tokens_per_second=900)
        store.add(now, status=serving(load=load, recent=None, last_minute=None, **fields))
        return store.fleet(now)["worker"]

    calibrating = view_after(1000, health=Health(HealthState.CALIBRATING))
    assert calibrating.demand.requests_per_second == 0
    assert calibrating.load == Load(running=0, waiting=0, output_tokens_per_second=0)
    assert view_after(1005, load_is_calibration=True).load == Load()
    assert view_after(1010).load == Load(running=7, output_tokens_per_second=900)


@pytest.mark.parametrize(
    ("status", "shown"),
    [
        (serving(recent=traffic(1), last_minute=traffic(2)), 2 * OUTPUT_TOKENS),
        (serving(last_minute=traffic(2), load=Load(output_tokens_per_second=7)), 7),
        (serving(last_minute=traffic(2), health=Health(HealthState.STALLED)), None),
        (serving(recent=None, last_minute=None), None),
    ],
    ids=["not logged", "logged", "stalled", "just started"],
)
def test_the_rate_of_tokens_is_the_engine_s_own_or_else_the_last_minute_s(store, status, shown):
    store.add(1000, status=status)
    assert store.fleet(1000)["worker"].load.output_tokens_per_second == shown


def test_a_worker_s_timeline(store):
    startup = Startup(seconds=9, stages=[StageTime("weights", 8)])
    store.add(1000, status=not_serving(starts=1, health=Health(HealthState.LOADING)))
    for now in (1010, 1020):
        store.add(now, status=serving(100, starts=1, startup=startup))
    store.add(1030, status=replace(OOM, starts=1), incidents=[Incident("oom", number=1, time=1029)])
    events = store.do(history.timeline, "worker", 99)
    kinds = ["health", "incident", "calibration", "health", "ready", "health", "start"]
    assert [event.kind for event in events] == kinds
    assert events[4].text == "ready after 9 s (weights 8 s)"


def test_what_is_old_is_dropped(store):
    later = 1000 + INCIDENT_DAYS * 86400 + 60
    for name in ("worker", "retired", "forgotten"):
        store.add(1000, worker=name, incidents=[Incident("oom", number=1)])
    store.do(retirement.retire, "retired", 1000)
    store.add(later, incidents=[Incident("cuda", number=2)])
    store.do(prune, later)
    assert [point.time for point in store.do(history.points, "worker", 9)] == [later]
    assert [event.kind for event in store.do(history.timeline, "worker", 9)] == [
        "health",
        "incident",
    ]
    assert list(store.fleet(later)) == ["forgotten", "worker"]
    assert store.do(workers.retired, later) == {}
