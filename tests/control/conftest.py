import itertools

import msgspec
import pytest

from agent.control.alerting import alerts
from agent.control.app import make_app
from agent.control.context import ServerSettings, Tokens
from agent.control.storage import ingest, workers
from agent.control.storage.database import open_database
from agent.control.surveyor import Surveyor
from agent.schema.report import Report
from tests.control.reports import post_of, report
from tests.support.programs import ADMIN_TOKEN, TOKEN, bearer, http


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_name(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "server.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def database(database_name):
    database = open_database(database_name)
    yield database
    database.dispose()


class Store:
    """The database without a server, on a clock that the test turns."""

    def __init__(self, database):
        self._database, self._numbers = database, itertools.count(1)
        self.surveyor = Surveyor()

    def do(self, function, *arguments):
        with self._database.begin() as connection:
            return function(connection, *arguments)

    def add(self, now, **fields):
        """One post, with a report that has just been made."""
        made = msgspec.convert(
            report(**{"sequence": next(self._numbers), "time": now, **fields}), Report
        )
        self.do(ingest.add, [ingest.Batch([made], made.time)], now)

    def add_backlog(self, now, times, posted, **fields):
        """One post of reports. Their `times` and `posted` are by the worker's clock."""
        made = [report(next(self._numbers), time=time, **fields) for time in times]
        self.do(ingest.add, [ingest.Batch(msgspec.convert(made, list[Report]), posted)], now)

    def fleet(self, now):
        return self.do(workers.fleet, now)

    def survey(self, now):
        return self.do(self.surveyor.take, now)

    def model(self, now):
        (model,) = self.survey(now).models.values()
        return model

    def review(self, rules, now):
        self.do(alerts.review, rules, self.survey(now), now)


@pytest.fixture
def store(database):
    return Store(database)


class Api:
    def __init__(self, url, database):
        self.url, self.database = url, database

    def post(self, *reports, token=TOKEN, sent=None):
        return self.send("POST", "/reports", post_of(*reports, sent=sent), token)

    def send(self, method, path, body=None, token=ADMIN_TOKEN):
        return http.request(method, f"{self.url}/api/v1{path}", json=body, headers=bearer(token))

    def get(self, path, token=ADMIN_TOKEN):
        return http.get(self.url + path, headers=bearer(token))

    def finished(self):
        return self.get("/api/v1/workers/worker").json()["status"]["requests"]["finished"]


@pytest.fixture
def start_api(database, servers):
    def start(**settings):
        settings = ServerSettings(**{"tokens": Tokens(TOKEN, ADMIN_TOKEN), **settings})
        return Api(servers.app(make_app(database, settings)), database)

    return start


@pytest.fixture
def api(start_api):
    return start_api()
