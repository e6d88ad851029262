import gc
import logging
import os
import signal
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.random_model import write_random_model
from tests.support.postgres import Cluster
from tests.support.programs import Programs
from tests.support.servers import Servers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Programs inherit an ignored signal, as under nohup, but they do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Begin with the tests that take minutes, so that others run while they wait."""

    def place(item):
        limit = item.get_closest_marker("timeout")
        return -limit.args[0] if limit and limit.args[0] >= 600 else 0

    items.sort(key=place)


def pytest_collection_finish():
    """Spare the garbage collector the thousands of tests and all that they have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def programs(tmp_path):
    programs = Programs(tmp_path)
    yield programs
    for program in programs.started:
        program.end()
    for program in programs.started:
        assert "Traceback" not in program.stderr, program.stderr
        assert "bug in enginewatch" not in program.stderr, program.stderr


@pytest.fixture(autouse=True)
def no_swallowed_bug(request):
    """The reader skips a line that makes our own code raise, which no other test would notice."""
    seen = BufferingHandler(capacity=10**6)
    (logger := logging.getLogger("agent.reading.reader")).addHandler(seen)
    yield
    logger.removeHandler(seen)
    if "caplog" not in request.fixturenames:
        assert [record.exc_info[1] for record in seen.buffer] == []


@pytest.fixture(autouse=True)
def own_environment():
    """A command that runs in this process must leave no setting behind."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def servers(tmp_path):
    servers = Servers(tmp_path)
    yield servers
    servers.close()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    write_random_model(path)
    return path


@pytest.fixture(scope="session")
def postgres():
    cluster = Cluster()
    yield cluster
    cluster.stop()
