"""From a sidecar's own measuring of simulated requests to the API, the page, the alert and the command."""

import functools
import json
import time

import pytest
from msgspec.structs import replace

from agent.analysis.traffic.interval import Interval
from agent.analysis.traffic.slices import Slicer
from agent.control.alerting import alerts
from agent.control.rollouts.finding import pairs_among
from agent.control.rollouts.watch import RolloutWatch
from agent.control.storage import slices
from agent.control.storage.retention import prune
from agent.reading.outcomes import Outcomes
from agent.schema.report import REPORT_VERSION, Receipt, Report
from tests.control.reports import OOM, report, serving
from tests.support.programs import ADMIN_TOKEN, free_port
from tests.support.traffic import SimulatedWorker
from tests.support.traffic_watch import NOON

SECONDS = 300
OLD = {"engine_version": "0.31", "flags": {"--max-num-seqs": 64}, "labels": {"track": "stable"}}
NEW = {"flags": {"--max-num-seqs": 64, "--dtype": "<b>half"}, "labels": {"track": "canary"}}
GOODBYE = Report(REPORT_VERSION, "worker", "first", 0, 0, serving(), goodbye=True)


@pytest.fixture
def database_name(request, tmp_path):
    """Only the tests that ask for it run on PostgreSQL."""
    if getattr(request, "param", None) == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "server.db")


@functools.cache
def measured(seed, slowness):
    worker = SimulatedWorker(seed=seed, rate=2, slots=8, slowness=slowness)
    worker.run(SECONDS)
    return worker.sidecar.slicer.take_for(GOODBYE, None)


def add_traffic(store, end, name, status, slowness=1.0, clock=0):
    """Store five minutes that end at `end`, from a worker whose clock is off by `clock`."""
    made = measured(name, slowness)
    for at in range(0, len(made), 20):
        own = [
            replace(one, end=one.end - NOON + end - SECONDS + clock) for one in made[at : at + 20]
        ]
        sent = own[-1].end
        store.add_backlog(sent - clock, [sent], sent, worker=name, status=status, slices=own)
    store.add_backlog(end, [end + clock], end + clock, worker=name, status=status, interval=3600)


@pytest.fixture
def now(store):
    """The end of five minutes in which the canary was 30% slower than two stable workers."""
    end = time.time()
    add_traffic(store, end, "old-1", serving(**OLD))
    add_traffic(store, end, "old-2", serving(**OLD), clock=-5000)
    add_traffic(store, end, "new", serving(**NEW), slowness=1.3, clock=700)
    return end


def rollouts(store, now):
    return store.do(RolloutWatch().of_model, "chat", store.survey(now).views, now)


def test_the_api_compares_groups_by_pattern_or_label(now, api):
    found = api.get("/api/v1/rollout?baseline=*&candidate=track=canary").json()
    assert found["verdict"] == "worse"
    assert found["baseline"]["workers"] == ["old-1", "old-2"]
    assert found["candidate"]["requests"] == pytest.approx(2 * SECONDS, rel=0.15)
    assert found["differences"] == [
        {"name": "engine", "baseline": "vLLM 0.31", "candidate": "vLLM 0.32"},
        {"name": "--dtype", "baseline": None, "candidate": "<b>half"},
    ]
    assert api.get("/api/v1/rollout?baseline=old-1&candidate=old-2").json()["verdict"] == "same"
    later = api.get(f"/api/v1/rollout?baseline=old-1&candidate=new&from={now - 30:.0f}").json()
    assert later["verdict"] == "unknown"


def test_selectors_that_cannot_be_compared_are_refused(api):
    for name, model in (("a", "chat"), ("b", "chat"), ("c", "code")):
        api.post(report(worker=name, interval=3600, status=serving(model=model, **OLD)))
    refusals = {
        "baseline=a&candidate=stable": "Did you mean track=stable?",
        "baseline=a&candidate=*": "also in the candidate",
        "baseline=*&candidate=a": "has workers of chat and code",
        "baseline=a&candidate=b&from=soon": "is not a time",
        "baseline=a": "candidate",
    }
    for query, words in refusals.items():
        reply = api.get(f"/api/v1/rollout?{query}")
        assert reply.status_code == 400
        assert words in reply.json()["error"]
    assert (
        api.get("/api/v1/rollout?baseline=*&candidate=a&model=chat").json()["verdict"] == "unknown"
    )


def test_the_page_shows_a_rollout_only_while_workers_differ(now, api):
    page = api.get("/model?name=chat").text
    assert 'id="rollout"' in page
    assert "The candidate is worse" in page
    assert "&lt;b&gt;half" in page
    api.post(report(sequence=1000, worker="new", interval=3600, status=serving(**OLD)))
    assert 'id="rollout"' not in api.get("/model?name=chat").text


def test_a_worse_candidate_alerts_until_it_is_rolled_back(now, store):
    watch, rules = RolloutWatch(), alerts.Rules(wait=1, webhooks=())

    def review(at):
        survey = store.survey(at)
        store.do(watch.renew, survey, at)
        store.do(alerts.review, rules, survey, at, watch.troubles)
        return store.do(alerts.of_models)

    review(now)
    (alert,) = review(now + 13)
    assert alert.notified
    assert alert.trouble.state == "worse_rollout"
    assert (
        "engine: vLLM 0.31 to vLLM 0.32; --dtype: not set to <b>half" in alert.trouble.evidence[-1]
    )
    store.add(now + 14, worker="new", interval=3600, status=serving(**OLD))
    review(now + 15)
    assert review(now + 45) == []


def test_a_fleet_of_unlike_gpus_raises_no_alert(now, store):
    store.add(now, worker="new", status=serving(gpu={"name": "A100"}, **NEW))
    store.do((watch := RolloutWatch()).renew, store.survey(now), now)
    assert rollouts(store, now)[0].verdict == "worse"
    assert watch.troubles == {}


def test_traffic_from_before_a_change_of_flags_is_left_out(now, store):
    store.add(now, worker="new", status=serving(flags={"--max-num-seqs": 8}))
    (rollout,) = rollouts(store, now)
    assert rollout.reason == "The candidate has reported no traffic with its present set-up."


def test_a_candidate_whose_engine_has_failed_is_worse(store):
    store.add(1000, worker="old", status=serving(**OLD))
    store.add(1000, worker="new", status=serving(**NEW))
    store.add(1001, worker="new", status=OOM)
    (rollout,) = rollouts(store, 1001)
    assert rollout.reason == "The engine has failed or hangs on new, and on no baseline worker."


def test_of_two_equally_old_groups_the_worse_one_is_the_candidate(store):
    add_traffic(store, NOON, "new", serving(flags={"--a": 1}), slowness=1.3)
    add_traffic(store, NOON, "old-1", serving(flags={"--a": 2}))
    (rollout,) = rollouts(store, NOON)
    assert rollout.verdict == "worse"
    assert rollout.candidate.workers == ["new"]


def test_the_baseline_is_what_has_served_longest_and_unknown_flags_are_no_difference(store):
    store.add(1000, worker="first", interval=3600, status=serving(flags={"--a": 1}))
    store.add(1000, worker="unread", interval=3600, status=serving(flags=None))
    assert pairs_among(store.survey(1000).views) == []
    store.add(2000, worker="later", status=serving(engine_version="0.30"))
    (pair,) = pairs_among(store.survey(2000).views)
    assert {worker.id for worker in pair.baseline} == {"first", "unread"}
    assert [worker.id for worker in pair.candidate] == ["later"]


@pytest.mark.parametrize(
    "database_name", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True
)
def test_old_slices_are_dropped(now, store):
    def stored(connection):
        return list(slices.since(connection, ["new"], 0))

    store.do(prune, now + 3600)
    assert store.do(stored)
    store.do(prune, now + 3 * 3600)
    assert store.do(stored) == []


@pytest.mark.slow
def test_the_exit_status_is_the_verdict(now, api, programs):
    def run(*options, url=api.url):
        token = {"ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
        return programs.run(
            "rollout", "--control-url", url, "--baseline", "old-1", *options, env=token
        )

    worse = run("--candidate", "new")
    assert worse.returncode == 1
    assert worse.stdout.startswith("worse: The candidate is worse")
    assert "vLLM 0.31" in worse.stdout
    same = run("--candidate", "old-2", "--json")
    assert same.returncode == 0
    assert json.loads(same.stdout)["verdict"] == "same"
    assert run("--candidate", "nobody").returncode == 2
    assert run("--candidate", "new", url=f"http://127.0.0.1:{free_port()}").returncode == 3


def test_a_slice_has_the_requests_that_a_crash_lost():
    slicer = Slicer()
    slicer.add(Interval(seconds=5, finished=3), Outcomes({"crash": 100}), start=1)
    slicer.add(Interval(seconds=5, finished=2), Outcomes({"crash": 107, "abandoned": 1}), start=2)
    (one,) = slicer.take_for(GOODBYE, None)
    assert one.failed == 7
    assert one.rejected == 1


def test_in_a_large_fleet_slices_wait_for_a_report_that_is_posted_whole():
    slicer, receipt = Slicer(), Receipt(1, whole_after=60)
    for _ in range(8):
        slicer.add(Interval(seconds=5, finished=3), Outcomes(), start=1)
        slicer.add(Interval(seconds=5, finished=0), Outcomes(), start=1)
    routine = replace(GOODBYE, goodbye=False, has_histograms=False)
    assert slicer.take_for(routine, receipt) == []
    assert len(slicer.take_for(replace(routine, has_histograms=True), receipt)) == 8
