import time

import pytest

from agent.control.app import make_app
from agent.control.auth import Tokens
from agent.control.store import Store
from tests.support.programs import ADMIN_TOKEN, TOKEN, bearer, http


def report(sequence=1, finished=0, worker="box", epoch="first", **more):
    status = {"phase": "ready", "health": {"state": "ok"}, "requests": {"finished": finished}}
    fields = {"version": 1, "worker": worker, "epoch": epoch, "sequence": sequence}
    return {**fields, "time": time.time(), "status": status, **more}


class Api:
    def __init__(self, url):
        self.url = url

    def post(self, *reports, token=TOKEN):
        body = {"reports": reports}
        return http.post(f"{self.url}/api/v1/reports", json=body, headers=bearer(token))

    def get(self, path, token=ADMIN_TOKEN):
        return http.get(self.url + path, headers=bearer(token))

    def finished(self):
        return self.get("/api/v1/workers/box").json()["status"]["requests"]["finished"]


@pytest.fixture
def api(servers, tmp_path):
    return Api(servers.app(make_app(Store(tmp_path / "server.db"), Tokens(TOKEN, ADMIN_TOKEN))))
