"""Workers that come and go, have wrong clocks, and fail again and again."""

import pytest
from msgspec.structs import replace

from agent.control import summary
from agent.control.alerting import alerts
from agent.control.incidents import listing
from agent.control.storage import commands, history, outages, retirement, tokens, workers
from agent.control.storage.retention import prune
from agent.schema.calibration import Calibration, Sustained
from agent.schema.health import Health, HealthState
from agent.schema.problems import Incident
from agent.schema.status import Recent
from parsers.events import Load
from tests.control.reports import (
    DEGRADED,
    FINDING,
    OOM,
    OUTPUT_TOKENS,
    not_serving,
    serving,
    traffic,
)

DAY = 86400
NOW = 1000 * DAY


def groups_at(store, now):
    return store.do(listing.by_cause_since, now - DAY, now)


def test_workers_that_are_gone_count_in_no_sum_and_are_nobody_s_twin(store):
    store.add(NOW - 60, worker="silent", status=serving(9000))
    store.add(NOW, worker="stopped", status=serving(9000, health=Health(HealthState.STOPPED)))
    store.add(NOW, worker="left", status=serving(9000, load=Load(running=50)), goodbye=True)
    store.add(NOW, status=serving(1000, recent=traffic(1600 / OUTPUT_TOKENS)))
    model = store.model(NOW)
    assert model.workers == 4
    assert model.gone == 3
    assert model.serving == 1
    assert model.workers_needed == 2
    assert model.load.running is None
    assert model.weights["stopped"] == 0
    standing = store.fleet(NOW)["worker"].standing
    assert standing.twins == 0
    assert standing.slow is False


def test_overloaded_workers_without_a_calibration_make_their_model_short(store):
    store.add(NOW, status=serving(1000, recent=traffic(6)))
    for name in "ab":
        store.add(NOW, worker=name, status=serving(recent=traffic(20, arrivals_per_second=75)))
    model = store.model(NOW)
    assert model.capacity.output_tokens_per_second == 3000
    assert model.utilization == pytest.approx(156 / 60)
    assert model.workers_short == 7


def test_open_requests_show_the_overload_of_an_engine_that_counts_no_arrivals(store):
    load = Load(running=10, waiting=20, output_tokens_per_second=1000)
    store.add(NOW, status=serving(1000, load=load, recent=Recent(60), estimate=None))
    model = store.model(NOW)
    assert model.load.output_tokens_per_second == 3000
    assert model.utilization == 3


def test_demand_is_what_arrives_and_not_what_is_served(store):
    recent = traffic(5, arrivals_per_second=20, mean_output_tokens=200)
    store.add(NOW, status=serving(1000, recent=recent, load=Load(output_tokens_per_second=1000)))
    model = store.model(NOW)
    assert model.load.requests_per_second == 20
    assert model.load.output_tokens_per_second == 4000
    assert model.workers_needed == 5


def test_embeddings_are_not_counted_as_output_tokens(store):
    result = Calibration(sustained=Sustained(concurrency=4, embeddings_per_second=900))
    store.add(NOW, status=serving(calibration=result, price_per_hour=1))
    model = store.model(NOW)
    assert model.capacity.embeddings_per_second == 900
    assert model.capacity.output_tokens_per_second is None
    assert model.usd_per_million_tokens is None


def test_retention_counts_from_the_day_of_retirement(store):
    store.add(NOW - 100 * DAY)
    store.review(alerts.Rules(5, []), NOW)
    store.do(prune, NOW + 89 * DAY)
    assert list(store.do(workers.retired, NOW)) == ["worker"]
    store.do(prune, NOW + 91 * DAY)
    assert not store.do(workers.exists, "worker")


@pytest.mark.parametrize("skew", [-2 * DAY, 2 * DAY])
def test_a_wrong_clock_hides_no_fault_and_ages_nothing(store, skew):
    incident = Incident("oom", number=1, time=NOW + skew - 3)
    status = serving(
        health=Health(HealthState.STALLED), findings=[replace(FINDING, since=NOW + skew - 60)]
    )
    store.add(NOW, time=NOW + skew, status=status, incidents=[incident])
    worker = store.fleet(NOW)["worker"]
    assert worker.since == NOW
    assert worker.findings[0].since == NOW - 60
    assert [(each.kind, each.first) for each in groups_at(store, NOW)] == [
        (None, NOW),
        ("oom", NOW - 3),
    ]


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_clock_leaves_the_history_alone(store, step):
    times = [NOW + 60 * minute for minute in range(4)]
    for now, offset in zip(times, (0, 0, step, step), strict=True):
        store.add(now, time=now + offset, interval=60)
    assert [point.time for point in store.do(history.points, "worker", 9)] == times


def test_a_backlog_of_several_posts_keeps_its_times_despite_a_wrong_clock(store):
    store.add(NOW, time=NOW - 2 * DAY, interval=60)
    times = [NOW - 2 * DAY + 60 * minute for minute in range(1, 71)]
    for first in (0, 32, 64):
        store.add_backlog(NOW + 4200, times[first : first + 32], posted=times[-1], interval=60)
    assert [each.time for each in store.do(history.points, "worker", 99)] == [
        NOW + 60 * minute for minute in range(71)
    ]


@pytest.mark.parametrize("skew", [-2 * DAY, 2 * DAY])
def test_a_backlog_at_first_contact_is_dated_by_the_server(store, skew):
    times = [NOW + skew - 60 * minute for minute in range(39, -1, -1)]
    for first in (0, 32):
        store.add_backlog(NOW, times[first : first + 32], posted=NOW + skew, interval=60)
    dated = [each.time for each in store.do(history.points, "worker", 99)]
    assert dated == [each - skew for each in times]


def test_a_gap_in_the_reports_is_in_the_timeline_and_restarts_the_age(store):
    for now in (NOW, NOW + 5, NOW + 5 + 5 * 3600):
        store.review(alerts.Rules(5, []), now)
        store.add(now, status=serving())
    assert store.fleet(now)["worker"].since == now
    events = store.do(history.timeline, "worker", 2)
    assert [(each.time, each.text) for each in events] == [
        (now, "ok"),
        (NOW + 5, "no report for 5 h"),
    ]
    assert [each.summary for each in groups_at(store, now)] == ["worker: silent"]


def test_a_degraded_spell_is_one_incident_although_its_finding_comes_later(store):
    store.add(NOW, status=replace(DEGRADED, findings=[]))
    store.add(NOW + 5, status=DEGRADED)
    assert [(each.state, each.count) for each in groups_at(store, NOW + 5)] == [("degraded", 1)]


def test_a_crash_loop_keeps_its_evidence_and_its_age(store):
    failed = replace(OOM, failure=replace(OOM.failure, evidence=["a line"]))
    looping = Health(HealthState.CRASH_LOOPING)
    steps = (
        failed,
        not_serving(health=Health(HealthState.LOADING)),
        replace(failed, health=looping),
        not_serving(health=looping),
        serving(),
        replace(failed, health=looping),
    )
    for tick, status in enumerate(steps):
        store.add(NOW + 5 * tick, status=status)
        if trouble := store.fleet(NOW + 5 * tick)["worker"].digest.trouble:
            assert trouble.since == NOW
            assert trouble.evidence == ["a line"]
            assert trouble.hint == "Lower it."
        assert (trouble is None) == (tick == 4)


def test_a_flood_of_one_cause_hides_no_other_and_each_worker_has_its_count(store):
    def incidents(kind, count, **more):
        return [Incident(kind, number=each, **more) for each in range(count)]

    store.add(NOW - 60, worker="rare", incidents=incidents("nccl", 1), interval=600)
    store.add(NOW - 30, worker="a", incidents=incidents("oom", 1), interval=600)
    store.add(NOW - 20, worker="a", incidents=[Incident("oom", number=0, count=6)])
    store.add(NOW, worker="b", incidents=incidents("oom", 24_000, fatal=True))
    store.do(retirement.retire, "a", NOW)
    oom, nccl = groups_at(store, NOW)
    assert oom.state == "fatal"
    assert oom.count == 24_006
    assert oom.first == NOW - 30
    assert oom.last == NOW
    assert [(each.worker, each.state, each.count, each.last) for each in oom.members] == [
        ("a", "survived", 6, NOW - 20),
        ("b", "fatal", 24_000, NOW),
    ]
    assert nccl.workers == ["rare"]


def test_a_token_s_last_use_is_kept_and_its_revocation_explains_the_silence(store):
    issued = store.do(tokens.issue, "worker", NOW)
    store.add(NOW)
    assert store.do(tokens.use, {tokens.hash_of(issued.token), "other"}, NOW + 1) == {"other"}
    assert [each.last_used for each in store.do(tokens.listed)] == [NOW + 1]
    store.do(tokens.revoke, issued.id, NOW + 2)
    assert store.fleet(NOW + 60)["worker"].health.reason.endswith("its token was revoked")
    store.add(NOW + 60)
    assert store.fleet(NOW + 120)["worker"].health.reason.endswith("it was ok")


def test_a_request_to_recalibrate_is_followed_to_its_end(store):
    def state():
        (worker,) = store.do(workers.load_full, list(store.fleet(NOW).values()))
        return worker.recalibration.state, worker.recalibration.note

    store.add(NOW, status=serving(100))
    store.do(commands.ask_to_recalibrate, "worker", NOW + 1)
    assert state() == ("undelivered", None)
    request = store.do(lambda each: each.exec_driver_sql("SELECT recalibrate FROM epochs").scalar())
    for status, expected in (
        (serving(100, calibration_note="It is off."), ("not_run", "It is off.")),
        (serving(100, health=Health(HealthState.CALIBRATING)), ("running", None)),
        (serving(110), ("done", None)),
    ):
        store.add(NOW + 5, status=replace(status, last_request=request))
        assert state() == expected


def test_alerts_read_only_the_workers_that_may_have_a_problem(store):
    store.add(NOW - 2 * DAY, worker="long-stopped", goodbye=True)
    store.add(NOW - 60, worker="stopped", goodbye=True)
    store.add(NOW - 60, worker="silent")
    store.add(NOW, worker="well")
    store.add(NOW, worker="failed", status=OOM)
    assert store.do(workers.due, NOW, DAY).keys() == {"long-stopped", "silent", "failed"}


def test_a_survey_reads_a_stopped_worker_again_only_after_it_has_reported(store):
    store.add(NOW - 60, goodbye=True)
    first = store.survey(NOW).workers["worker"]
    assert store.survey(NOW + 1).workers["worker"] is first
    store.add(NOW + 2, status=serving(model="other"), goodbye=True)
    assert list(store.survey(NOW + 60).models) == ["other"]


def test_workers_are_awaited_and_not_gone_after_a_restart_of_the_server(store):
    store.add(NOW)
    store.do(outages.record_start, NOW + 60)
    awaited = store.do(summary.of_fleet, store.survey(NOW + 61))
    assert awaited.awaited == 1
    assert awaited.gone == 0
    dead = store.do(summary.of_fleet, store.survey(NOW + 120))
    assert dead.silent == 1
    assert dead.need_action == 1
