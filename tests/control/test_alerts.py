"""When an alert is told, on a clock that the test turns; then its delivery."""

import json
import time
from functools import partial

import pytest
from aiohttp import web
from msgspec.structs import replace

from agent.control import summary
from agent.control.alerting import alerts, outbox
from agent.control.alerting.receivers.slack import Slack
from agent.control.alerting.receivers.webhook import Webhook
from agent.control.incidents import listing
from agent.control.storage import outages, retirement, silences
from agent.schema.hardware import Host
from agent.schema.health import Health, HealthState
from agent.schema.status import Requests, Startup
from parsers.events import Load
from tests.control.reports import (
    DEGRADED,
    FINDING,
    OOM,
    not_serving,
    report,
    serving,
    traffic,
)
from tests.support.programs import wait_for

LOADING = not_serving(health=Health(HealthState.LOADING))


class Fleet:
    def __init__(self, store):
        self.store, self.now, self.statuses, self.notices = store, 1000, {}, []
        self.rules = alerts.Rules(5, ["hook"], base_url="https://control.example")

    def told_in(self, seconds, **statuses):
        """Workers report each 5 s, until their status is None. Returns each notice's first line."""
        self.statuses |= statuses
        told = []
        for _ in range(0, seconds, 5):
            for name, status in self.statuses.items():
                if status is not None:
                    self.store.add(self.now, worker=name, status=status)
            self.store.review(self.rules, self.now)
            while delivery := self.store.do(outbox.claim, "hook", self.now):
                self.notices.append(delivery.notice)
                told.append(delivery.notice.text.partition("\n")[0])
                self.store.do(outbox.finish, delivery)
            self.now += 5
        return told


@pytest.fixture
def fleet(store):
    return Fleet(store)


def test_one_alert_for_a_whole_crash_loop_and_one_recovery(fleet):
    assert (
        fleet.told_in(
            20, a=LOADING, idle=serving(), off=not_serving(health=Health(HealthState.STOPPED))
        )
        == []
    )
    assert fleet.told_in(10, a=OOM) == ["a is failed: oom: CUDA out of memory. Try: Lower it."]
    for status in (LOADING, replace(OOM, health=Health(HealthState.CRASH_LOOPING)), LOADING):
        assert fleet.told_in(20, a=status) == []
    assert fleet.told_in(5, a=serving()) + fleet.told_in(20, a=OOM) == []
    assert fleet.told_in(30, a=serving()) == ["Resolved: a: oom."]


def test_an_outage_is_one_notice(fleet):
    names = [f"gpu-{number}" for number in range(9)]
    first = fleet.told_in(5, **dict.fromkeys(names[:4], OOM))
    (told,) = first + fleet.told_in(30, **dict.fromkeys(names[4:], OOM))
    assert told.startswith("9 workers, same OOM, all on vLLM 0.32 (gpu-0, ")
    assert len(fleet.told_in(30, **dict.fromkeys(names, serving()))) == 1


def test_a_restart_of_the_server_sends_no_storm_and_misses_no_death(fleet):
    assert len(fleet.told_in(10, a=serving(), gone=serving(), down=OOM)) == 1
    fleet.now = 5000
    fleet.store.do(outages.record_start, 5000)
    states = {name: each.health.state for name, each in fleet.store.fleet(5000).items()}
    assert states == {"a": "unknown", "gone": "unknown", "down": "failed"}
    assert fleet.told_in(20, a=None, gone=None, down=None) == []
    (told,) = fleet.told_in(60, a=serving(), down=OOM)
    assert told.startswith("gone is silent: no report for")


@pytest.mark.parametrize("match", ["a*", "zone=1"])
def test_a_silence_holds_an_alert_back_until_it_ends(fleet, match):
    fleet.store.do(silences.add, silences.WantedSilence(match, 60), fleet.now)
    zoned = replace(OOM, labels={"zone": "1"})
    (told,) = fleet.told_in(30, a1=zoned, a2=zoned, b=OOM)
    assert told.startswith("b is failed")
    assert fleet.told_in(25, a2=serving(labels={"zone": "1"})) == []
    assert [text[:12] for text in fleet.told_in(30)] == ["a1 is failed"]


def test_a_retired_worker_pages_nobody(fleet):
    fleet.told_in(5, a=serving())
    fleet.store.do(retirement.retire, "a", fleet.now)
    assert fleet.told_in(60, a=None) == []


def test_a_slow_worker_is_resolved_only_by_a_better_result(fleet):
    (told,) = fleet.told_in(20, a=serving(600), b=serving(1000), c=serving(1000))
    assert "60% of its 2 twins" in told
    assert fleet.told_in(30, a=serving()) == []
    assert fleet.told_in(30, a=serving(990)) == ["Resolved: a: slow."]


def test_webhooks_are_retried_in_order_and_text_stays_text(start_api, servers):
    posts = {"/plain": [], "/slack": []}

    async def receive(request):
        posts[request.path].append(json.loads(await request.read()))
        return web.Response(status=503 if len(posts[request.path]) == 1 else 200)

    url = servers.scripted(receive)
    hooks = (Webhook(f"{url}/plain"), Slack(f"{url}/slack"))
    api = start_api(receivers=hooks, alert_wait=0.1)
    health = Health(HealthState.FAILED, "<!channel> <http://a|b>")
    api.post(report(status=replace(OOM, health=health)))
    wait_for(lambda: posts["/plain"])
    api.post(report(2))
    wait_for(lambda: [len(each) for each in posts.values()] == [3, 3])
    refused, firing, resolved = posts["/plain"]
    assert refused == firing
    assert firing["status"] == "firing"
    assert resolved["status"] == "resolved"
    assert firing["groups"][0]["workers"] == ["worker"]
    assert firing["groups"][0]["kind"] == "oom"
    assert "&lt;!channel&gt;" in posts["/slack"][0]["text"]
    assert "<" not in json.dumps(posts["/slack"])


def test_a_notice_is_enough_to_act_on(fleet):
    failure = replace(OOM.failure, evidence=["Tried to allocate 2 GiB"])
    status = replace(OOM, failure=failure, model="chat", labels={"zone": "eu"}, host=Host("node-7"))
    fleet.told_in(10, a=status)
    (notice,) = fleet.notices
    assert notice.text.splitlines()[1:] == [
        "Details of a: host node-7, model chat, vLLM 0.32, zone=eu, since 1970-01-01 00:16:40 UTC.",
        "Evidence: Tried to allocate 2 GiB",
        "https://control.example/workers/a",
    ]
    (detail,) = notice.alerts
    assert detail.host == "node-7"
    assert detail.engine_version == "0.32"
    assert detail.since == 1000
    assert detail.labels == {"zone": "eu"}
    assert detail.hint == "Lower it."


@pytest.mark.parametrize(
    ("status", "evidence", "hint"),
    [
        (serving(health=Health(HealthState.STALLED), load=Load(running=3)), "3 running", "Restart"),
        (
            serving(health=Health(HealthState.STUCK), startup=Startup(stage="weights")),
            "weights",
            "--stuck-after",
        ),
        (serving(health=Health(HealthState.UNREACHABLE, "refused")), "refused", "--engine-url"),
        (DEGRADED, FINDING.text, FINDING.hint),
        (
            serving(health=Health(HealthState.DEGRADED, "p95 is 2 s")),
            "p95 is 2 s",
            "add workers",
        ),
        (
            serving(600, gpu={"power_limit": 250}),
            "twins have a power limit of 700 W",
            "recalibrate",
        ),
        (None, "It said: ok", "sidecar is running"),
    ],
    ids=["stalled", "stuck", "unreachable", "finding", "degraded", "slow", "silent"],
)
def test_every_kind_of_alert_has_evidence_and_a_hint(fleet, status, evidence, hint):
    fleet.told_in(5, a=serving(), b=serving(1000), c=serving(1000))
    fleet.told_in(30, a=status)
    ((detail,),) = (each.alerts for each in fleet.notices)
    assert evidence in " ".join(detail.evidence)
    assert hint in detail.hint


def test_an_alert_is_updated_when_its_cause_changes(fleet):
    def status(state, reason):
        return serving(health=Health(state, reason))

    assert len(fleet.told_in(10, a=status("stalled", "for 9 s"))) == 1
    assert fleet.told_in(10, a=status("stalled", "for 19 s")) == []
    (update,) = fleet.told_in(30, a=status("stuck", "in weights"))
    assert update.startswith("Update: a is stuck: in weights.")
    assert fleet.notices[-1].alerts[0].previous_cause == "stalled"
    assert (
        fleet.store.do(alerts.listed)[0].trouble
        == fleet.store.fleet(fleet.now)["a"].troubles["health"]
    )
    assert fleet.told_in(30, a=serving()) == ["Resolved: a: stuck."]


def test_a_fault_that_has_already_recovered_is_an_incident_and_no_notice(fleet):
    stalled = serving(health=Health(HealthState.STALLED))
    assert fleet.told_in(5, a=stalled) + fleet.told_in(30, a=serving()) == []
    assert fleet.store.do(alerts.listed) == []
    (group,) = fleet.store.do(listing.by_cause_since, 0, 1030)
    assert group.summary == "a: stalled"
    assert group.state == "ended"
    assert group.first == 1000


def test_a_goodbye_raises_no_alert_and_ends_all_but_a_failure(fleet):
    stalled = serving(health=Health(HealthState.STALLED))
    last = {"well": serving(), "stalled": stalled, "down": OOM, "slow": serving(600)}
    fleet.told_in(10, **last, b=serving(1000), c=serving(1000))
    for name, status in last.items():
        fleet.store.add(fleet.now, worker=name, status=status, goodbye=True)
    fleet.told_in(120, **dict.fromkeys(last))
    assert [each.text for each in fleet.notices[1:]] == [
        "Resolved: slow: slow. It was stopped.",
        "Resolved: stalled: stalled. It was stopped.",
    ]
    assert [each.worker for each in fleet.store.do(alerts.listed)] == ["down"]


def test_a_sidecar_that_restarts_during_a_stall_resolves_nothing(fleet):
    stalled = serving(health=Health(HealthState.STALLED))
    fleet.told_in(10, worker=stalled)
    fleet.store.add(fleet.now, worker="worker", status=stalled, goodbye=True)
    fleet.told_in(40, worker=None)
    fleet.told_in(120, worker=stalled)
    assert [each.status for each in fleet.notices] == ["firing"]


def test_trouble_is_as_old_as_the_sidecar_says(store):
    store.add(
        5000, worker="worker", status=serving(health=Health(HealthState.STUCK), health_since=1400)
    )
    trouble = store.fleet(5000)["worker"].troubles["health"]
    assert trouble.since == 1400
    assert trouble.began_earlier is False


def test_retirement_resolves_an_alert_and_a_report_brings_a_gone_worker_back(fleet):
    fleet.rules = fleet.rules._replace(retire_after=60)
    fleet.told_in(5, gone=serving(), down=OOM)
    assert len(fleet.told_in(40, gone=None)) == 2
    assert fleet.told_in(40) == ["Resolved: gone: silent. It was retired."]
    fleet.store.do(retirement.retire, "down", fleet.now)
    assert fleet.told_in(20) == ["Resolved: down: oom. It was retired."]
    assert list(fleet.store.fleet(fleet.now)) == []
    past = fleet.store.do(listing.by_cause_since, 0, fleet.now)
    assert [(each.summary, each.count) for each in past] == [("down: oom", 1), ("gone: silent", 1)]
    assert fleet.told_in(20, gone=serving()) == []
    assert list(fleet.store.fleet(fleet.now)) == ["gone"]
    assert [each.count for each in fleet.store.do(listing.by_cause_since, 0, fleet.now)] == [1, 1]


def test_a_long_outage_of_the_server_retires_nobody_who_returns(fleet):
    fleet.told_in(10, a=serving(), down=OOM)
    fleet.now += 3 * 86400
    fleet.store.do(outages.record_start, fleet.now)
    assert fleet.told_in(15, a=None, down=None) + fleet.told_in(30, a=serving(), down=OOM) == []
    assert [each.kind for each in fleet.store.do(listing.by_cause_since, 0, fleet.now)] == ["oom"]


def test_a_model_with_too_few_workers_for_a_minute(fleet):
    busy = serving(1000, recent=traffic(20, arrivals_per_second=40))
    calm = serving(1000, recent=traffic(9))
    assert fleet.told_in(40, a=busy, b=busy) + fleet.told_in(5, a=calm, b=calm) == []
    assert fleet.told_in(55, a=busy, b=busy) == []
    assert fleet.told_in(15) == [
        "Model chat has too few workers: its demand needs 5 workers at 80% utilization, and it "
        "has 2 serving. Try: Add 3 more, or reduce the traffic."
    ]
    assert fleet.notices[0].alerts[0].url == "https://control.example/model?name=chat"
    shown = fleet.store.do(summary.of_fleet, fleet.store.survey(fleet.now))
    assert [each.model for each in shown.problems] == ["chat"]
    shared = dict.fromkeys("abcde", serving(1000, recent=traffic(16)))
    assert fleet.told_in(80, **shared) == ["Resolved: chat: too few workers."]


@pytest.mark.parametrize(
    ("ending", "arrivals", "is_short"),
    [
        (replace(OOM, model="chat"), 2, True),
        (None, 2, True),
        (replace(OOM, model="chat"), 0, False),
        (serving(health=Health(HealthState.STOPPED)), 2, False),
    ],
)
def test_a_model_with_traffic_that_no_worker_serves(fleet, ending, arrivals, is_short):
    recent = traffic(arrivals)
    assert fleet.told_in(20, a=serving(recent=recent)) == []
    told = fleet.told_in(100, a=ending and replace(ending, recent=recent))
    assert [each for each in told if each.startswith("Model")] == is_short * [
        "Model chat has too few workers: it has had traffic lately, and none of its workers is "
        "serving. Try: Repair one of its workers, or add another."
    ]
    told = fleet.told_in(140, a=serving(recent=recent))
    assert ("Resolved: chat: too few workers." in told) == is_short


def test_a_sidecar_that_is_catching_up_raises_no_alert_and_shows_no_demand(fleet):
    for state in ("unreachable", "ok"):
        for finished in range(0, 6000, 1000):
            requests = Requests(finished=finished)
            status = serving(
                health=Health(state),
                requests=requests,
                catching_up=True,
                recent=None,
                last_minute=None,
            )
            assert fleet.told_in(5, a=status) == []
    assert fleet.store.fleet(fleet.now)["a"].demand.requests_per_second is None
    fleet.told_in(5, a=serving(requests=Requests(finished=9000), recent=traffic(2)))
    assert fleet.store.fleet(fleet.now)["a"].demand.requests_per_second == 2


@pytest.mark.parametrize("status", [403, 404, 410])
def test_slack_s_permanent_errors_are_not_retried(start_api, servers, status):
    texts = []

    async def receive(request):
        texts.append((await request.json())["text"].split()[0])
        return web.Response(status=status)

    api = start_api(receivers=(Slack(servers.scripted(receive)),), alert_wait=0.1)
    api.post(report(status=OOM))
    wait_for(lambda: texts)
    api.post(report(worker="new", status=OOM))
    assert wait_for(lambda: len(texts) > 1 and texts) == ["worker", "new"]


def test_retry_after_is_honoured(start_api, servers):
    async def receive(_):
        return web.Response(status=429, headers={"Retry-After": "900"})

    def due():
        with api.database.connect() as connection:
            return connection.exec_driver_sql("SELECT due FROM deliveries").scalar() or 0

    began = time.time()
    api = start_api(receivers=(Slack(servers.scripted(receive)),), alert_wait=0.1)
    api.post(report(status=OOM))
    wait_for(lambda: began + 900 <= due() <= time.time() + 900)


def test_a_corrected_webhook_is_told_what_is_firing_and_not_what_it_never_heard_of(fleet):
    right = fleet.rules
    fleet.rules = right._replace(webhooks=["mistyped"])
    assert fleet.told_in(10, a=OOM, b=OOM) == []
    assert fleet.told_in(5, a=serving()) == []
    fleet.rules = right
    assert fleet.told_in(30) == ["b is failed: oom: CUDA out of memory. Try: Lower it."]
    assert fleet.notices[0].alerts[0].previous_cause is None
    assert fleet.told_in(30, b=serving()) == ["Resolved: b: oom."]


@pytest.mark.parametrize(("is_rejected", "later"), [(True, []), (False, ["firing", "resolved"])])
def test_a_webhook_that_lost_a_notice_is_not_told_only_of_its_end(fleet, is_rejected, later):
    for now in (990, 995):
        fleet.store.add(now, worker="a", status=OOM)
        fleet.store.review(fleet.rules, now)
    lost = fleet.store.do(outbox.claim, "hook", 995)
    fleet.store.do(partial(alerts.record_loss, is_rejected=is_rejected), "hook", lost.notice)
    fleet.store.do(outbox.finish, lost)
    fleet.told_in(10, a=OOM)
    fleet.told_in(30, a=serving())
    assert [notice.status for notice in fleet.notices] == later


def test_a_resolution_that_waits_behind_a_rejected_notice_is_dropped_with_it(fleet):
    for now, status in ((970, OOM), (975, OOM), (980, serving()), (990, serving())):
        fleet.store.add(now, worker="a", status=status)
        fleet.store.review(fleet.rules, now)
    assert fleet.store.do(alerts.listed) == []
    lost = fleet.store.do(outbox.claim, "hook", 990)
    fleet.store.do(partial(alerts.record_loss, is_rejected=True), "hook", lost.notice)
    fleet.store.do(outbox.finish, lost)
    assert fleet.told_in(10, a=serving()) == []
