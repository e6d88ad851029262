"""The changes that a large fleet's workers post between their whole reports."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.control.api import inbox
from agent.control.storage import changes, counts, history, ingest, workers
from agent.schema.abridging import Abridger
from agent.schema.changes import changes_between, with_changes
from agent.schema.health import Health, HealthState
from agent.schema.problems import Incident
from agent.schema.report import Report
from agent.schema.status import Requests
from agent.schema.usage import Usage
from agent.sidecar.sinks.reporter import Reporter
from parsers.events import Load
from tests.control.reports import FINDING, OOM, report, serving, traffic
from tests.support.programs import ADMIN_TOKEN, TOKEN, bearer, http, wait_for


def busy(finished=0, arrivals=2, rate=1000, **fields):
    requests = Requests(finished=finished)
    return serving(rate, requests=requests, recent=traffic(arrivals), **fields)


def abridged(sequence, status, **fields):
    made = report(sequence, status=status, **{"has_histograms": False, **fields})
    return msgspec.json.decode(msgspec.json.encode(made))


NEWS = {
    "a failure": {"status": OOM},
    "another state": {"status": busy(health=Health(HealthState.SATURATED))},
    "a finding": {"status": busy(findings=[FINDING])},
    "a lost GPU": {"status": busy(gpu={"lost": True})},
    "no more GPUs": {"status": busy(gpus=None)},
    "a restart": {"status": busy(starts=2)},
    "another capacity": {"status": busy(estimate=None)},
    "an incident": {"incidents": [Incident("oom", number=1)]},
    "histograms": {"has_histograms": True},
    "a goodbye": {"goodbye": True},
    "another epoch": {"epoch": "second"},
}


@pytest.mark.parametrize("news", NEWS)
def test_news_needs_a_whole_report(news):
    base = abridged(1, busy())
    assert changes_between(base, abridged(2, busy(9)))
    assert changes_between(base, abridged(2, **{"status": busy(9), **NEWS[news]})) is None


_VALUES = st.recursive(
    st.none() | st.integers(0, 2),
    lambda inner: (
        st.dictionaries(st.sampled_from("01a"), inner, max_size=3)
        | st.lists(st.integers(0, 2), max_size=2)
        | st.lists(st.dictionaries(st.just("a"), inner), max_size=2)
    ),
    max_leaves=6,
)


@given(_VALUES, _VALUES)
def test_changes_give_back_exactly_the_status_that_they_were_made_from(before, after):
    base, later = abridged(1, busy()), abridged(2, busy(9, arrivals=3, gpu={"power": 500}))
    base["status"]["host"] = before
    later["status"]["host"] = after
    if made := changes_between(base, later):
        assert with_changes(base["status"], made["status"]) == later["status"]


class Worker:
    """It posts to a store as a sidecar would, on a clock that the test turns."""

    def __init__(self, store):
        self.store = store
        self.now = 6000
        self.receipt = self.base = None
        self.wholes = []
        self._abridger = Abridger()

    def send(self, status, **fields):
        self.now += 5
        whole = Report(1, "a", fields.pop("epoch", "first"), self.now, self.now, status, **fields)
        made = self._abridger.abridge(whole, self.receipt)
        document = msgspec.json.decode(msgspec.json.encode(made))
        if self.base and (changed := changes_between(self.base, document)):
            json = msgspec.json.encode(changed).decode()
            post = changes.Posted("a", made.epoch, changed["base"], made.sequence, json)
            if self.store.do(changes.add, [post], self.now)[0]:
                return
        batch = ingest.Batch([made], self.now, wants_changes=True)
        (self.receipt,) = self.store.do(ingest.add, [batch], self.now)
        self.base = document if self.receipt.whole_after else None
        self.wholes.append(self.now)

    def send_changes(self, status):
        """Send reports until one of them goes as changes."""
        for _ in range(4):
            self.send(status)
            if self.wholes[-1] != self.now:
                return
        raise AssertionError("every report was sent whole")

    def stored(self):
        (worker,) = self.store.do(workers.load_full, self.store.survey(self.now).views)
        return worker

    def points(self):
        return self.store.do(history.points, "a", 100)


@pytest.fixture
def worker(store):
    worker = Worker(store)
    worker.send_changes(busy())
    return worker


def test_every_report_is_seen_at_once_and_every_minute_has_its_point(worker, store):
    began = worker.stored().health_since
    for step in range(1, 61):
        status = busy(10 * step, load=Load(step, 0), gpu={"temperature": step})
        worker.send(status)
        stored = worker.stored()
        assert msgspec.to_builtins(stored.status) == msgspec.to_builtins(status)
        assert stored.sequence == stored.last_seen == worker.now
        assert store.model(worker.now).load.running == step
    assert stored.health_since == began
    assert len(worker.wholes) <= 2 + 6
    minutes = [point.time // 60 for point in worker.points()]
    assert minutes[:5] == [100, 101, 102, 103, 104]


def test_demand_follows_the_changes(worker, store):
    worker.send_changes(busy())
    assert store.model(worker.now).load.requests_per_second == 2
    whole = worker.wholes[-1]
    worker.send(busy(arrivals=9))
    assert worker.wholes[-1] == whole
    assert store.model(worker.now).load.requests_per_second == 9


def test_a_worker_that_posts_changes_is_silent_only_when_they_stop(worker, store):
    for _ in range(8):
        worker.send_changes(busy())
        assert not store.do(workers.due, worker.now + 16, 86400)
    assert list(store.do(workers.due, worker.now + 18, 86400)) == ["a"]


def test_the_last_changes_of_a_silent_worker_reach_its_history(worker, store):
    worker.send_changes(busy(777))
    assert not store.do(ingest.take_last_changes, worker.now + 5)
    assert store.do(ingest.take_last_changes, worker.now + 20)
    assert not store.do(ingest.take_last_changes, worker.now + 25)
    assert worker.stored().last_seen == worker.now
    assert worker.points()[-1].requests.finished == 777


@pytest.mark.parametrize("ending", ["silence", "failure", "new state folder"])
def test_the_requests_and_seconds_in_changes_are_all_counted(store, ending):
    worker = Worker(store)
    for step in range(30):
        worker.send(busy(usage=Usage(requests=10 * step)))
    assert worker.wholes[-1] < worker.now - 15
    if ending == "silence":
        store.do(ingest.take_last_changes, worker.now + 20)
    elif ending == "failure":
        worker.send(OOM)
    else:
        worker.send(busy(usage=Usage(requests=0)), epoch="second")
    minutes = store.do(counts.buckets, counts.MINUTE, 0, 9000)["chat"]
    assert sum(each.counts.requests for each in minutes) == pytest.approx(290)
    assert sum(each.counts.served_seconds for each in minutes) >= 29 * 5 - 0.01


def test_a_worker_with_a_problem_sends_whole_reports(worker):
    worker.send(OOM)
    assert worker.receipt.whole_after is None
    assert worker.stored().status.failure.kind == "oom"


def test_a_clone_is_noticed_although_its_twin_posts_changes(worker, store):
    worker.send_changes(busy())
    clone = busy(host={"name": "other"})
    store.add(worker.now + 1, worker="a", sequence=worker.now, status=clone)
    assert worker.stored().duplicate_id


@pytest.fixture
def large_api(start_api, monkeypatch):
    monkeypatch.setattr(inbox, "MANY_POSTS", 1)
    api = start_api()
    base = abridged(1, busy())
    assert api.post(base).json()["whole_after"]

    def post_changes(sequence, token=TOKEN, **fields):
        made = changes_between(base, abridged(sequence, busy(sequence)))
        return api.send("POST", "/changes", made | fields, token)

    api.post_changes = post_changes
    return api


def test_changes_that_do_not_follow_the_stored_report_are_refused(large_api):
    assert large_api.post_changes(5).json()["accepted"] == 1
    for wrong in ({"base": 0}, {"epoch": "other"}, {"worker": "other"}):
        assert large_api.post_changes(6, **wrong).status_code == 409
    assert large_api.post_changes(4).status_code == 409
    assert large_api.post_changes(6, status={"load": 1}).status_code == 400
    assert large_api.post(abridged(3, busy(3))).json()["whole_after"] is None
    assert large_api.finished() == 5


def test_commands_and_tokens_apply_to_changes(large_api):
    other, own = (large_api.send("POST", "/tokens", {"worker": w}).json() for w in ("b", "worker"))
    assert large_api.post_changes(2, other["token"]).status_code == 409
    assert large_api.post_changes(2, own["token"]).ok
    large_api.send("PUT", "/calibration", {"paused": True})
    assert "pause_calibration" in large_api.post_changes(3).text
    large_api.send("POST", "/workers/worker/recalibrate")
    assert large_api.post_changes(4).status_code == 409
    large_api.send("DELETE", f"/tokens/{own['id']}")
    assert large_api.post_changes(5, own["token"]).status_code == 409
    assert large_api.finished() == 3


def test_a_sidecar_posts_changes_and_the_whole_report_when_asked(large_api):
    reporter = Reporter(large_api.url, TOKEN, None)

    def deliver(*sequences):
        reporter.offer({n: msgspec.json.encode(abridged(n, busy(n))) for n in sequences})
        wait_for(lambda: reporter.delivered == sequences[-1])
        assert large_api.finished() == sequences[-1]
        with large_api.database.begin() as connection:
            return connection.exec_driver_sql("SELECT base FROM workers").scalar()

    assert deliver(2) == 2
    assert deliver(3) == 2
    assert deliver(4, 5) == 2
    large_api.send("POST", "/workers/worker/restore")
    assert deliver(6) == 6
    assert deliver(7) == 6
    reporter.close()


def test_the_shortcut_of_a_real_server_checks_tokens_and_bodies(programs):
    server = programs.server()
    made = changes_between(abridged(1, busy()), abridged(2, busy(2)))

    def post(token, body):
        url = f"{server.url}/api/v1/changes"
        return http.post(url, json=body, headers=bearer(token)).status_code

    assert post(TOKEN, made) == 409
    assert post(TOKEN, {}) == 400
    assert post("wrong", made) == 401
    assert post("", made) == 401
    assert post(ADMIN_TOKEN, made) == 403
