"""How counts and incidents are stored, summed and dropped, in each kind of database."""

import random

from msgspec.structs import replace

from agent.control.alerting import burn_rate
from agent.control.fleet.counts import Counts, Span
from agent.control.incidents import listing
from agent.control.storage import counts, rollups, totals
from agent.control.storage.retention import prune
from agent.schema.health import HealthState
from agent.schema.problems import Fault, Incident
from tests.control.reports import OOM, serving
from tests.control.test_incidents import incidents
from tests.control.test_report import DAY, HOUR, NOW, down, model, report, used


def sum_hours(store, now):
    while store.do(counts.sum_an_hour, now):
        pass


def test_two_workers_add_up_from_their_first_reports(store):
    for step in range(61):
        store.add(NOW + 10 * step, worker="a", status=used(5000 + 20 * step, failed=step))
        if step <= 30:
            store.add(NOW + 10 * step, worker="b", status=used(60 * step, late=2 * step))
    found = model(store)
    assert found.requests == 1200 + 1800
    assert found.failed_requests == 60
    assert found.late_requests == 60
    assert found.good_ratio == 0.96
    assert found.good_ratio_range is None
    assert found.objective_met is False
    assert found.error_budget_left == -3
    assert found.availability == 1
    assert found.peak_requests_per_second == 8
    assert found.output_tokens == 300_000
    assert found.usd == 900
    assert found.usd_per_million_tokens == 3000
    assert found.notes == []
    part = model(store, NOW + 310, NOW + 330, NOW + 600)
    assert part.requests == 40
    assert part.usd == 20
    assert part.peak_requests_per_second == 2


def test_a_model_is_available_while_any_of_its_workers_serves(store):
    for second in range(0, 110, 10):
        for name, is_down in (("a", 20 <= second < 60), ("b", 50 <= second < 90)):
            status = down(0, HealthState.FAILED, model="chat") if is_down else used(0)
            store.add(NOW + second, worker=name, status=status)
    found = model(store)
    assert found.availability == 0.9
    assert found.served_seconds == 120
    assert found.requests == 0
    assert found.good_ratio is None


def test_any_period_equals_the_sum_of_its_minutes_whether_or_not_its_hours_are_summed(store):
    chance = random.Random(1)
    requests = [chance.randrange(100) for _ in range(8 * 60)]
    spans = [
        Span("chat", NOW + 60 * minute, NOW + 60 * minute + 60, count > 9, Counts(count))
        for minute, count in enumerate(requests)
    ]
    now = NOW + 8 * HOUR
    store.do(counts.add, spans[:100] + spans[101:], now)
    sum_hours(store, now)
    store.do(counts.add, spans[100:101], now)
    for _ in range(2):
        for _ in range(20):
            first = chance.randrange(len(requests) - 5)
            last = chance.randrange(first + 5, len(requests) + 1)
            own = requests[first:last]
            found = store.do(totals.between, NOW + 60 * first, NOW + 60 * last, now)["chat"]
            assert found.counts.requests == sum(own)
            assert found.up_seconds == 60 * sum(count > 9 for count in own)
            assert found.peak == max(sum(own[at : at + 5]) for at in range(len(own)))
        sum_hours(store, now)


def test_a_year_ago_has_an_answer_by_the_hour_and_fourteen_months_ago_has_none(store):
    span = Span("chat", NOW, NOW + 2 * HOUR, True, Counts(7200, paid_seconds=7200, usd=4))
    store.do(counts.add, [span], NOW + DAY)
    sum_hours(store, NOW + DAY)
    store.do(prune, NOW + 397 * DAY)
    assert store.do(counts.buckets, counts.MINUTE, 0, NOW + DAY) == {}
    found = model(store, NOW + HOUR / 2, NOW + DAY, NOW + 397 * DAY)
    assert found.requests == 5400
    assert found.usd == 3
    assert found.peak_requests_per_second == 1
    store.do(prune, NOW + 425 * DAY)
    assert report(store, NOW, NOW + DAY, NOW + 425 * DAY).models == []


def test_a_period_from_before_the_counts_is_unknown(store):
    store.add(NOW - DAY, status=serving())
    while store.do(rollups.advance, NOW):
        pass
    store.add(NOW, worker="new", status=used(0))
    store.add(NOW + 5, worker="new", status=used(9))
    before = report(store, NOW - 2 * DAY, NOW - HOUR)
    assert before.counted_from == NOW
    assert [(each.model, each.requests, each.usd) for each in before.models] == [
        ("chat", None, None)
    ]
    assert before.notes[0].endswith("so this period is unknown.")
    across = report(store, NOW - 2 * DAY, NOW + HOUR)
    assert across.models[0].requests == 9
    assert across.notes[0].endswith("so the time before that is unknown.")


def test_repeats_count_in_the_period_in_which_they_happened(store):
    fault = Incident("server_error", "The template failed.", number=1)
    store.add(NOW - 3 * DAY, incidents=[fault])
    store.add(NOW - 3 * DAY + 5, incidents=[replace(fault, count=500)])
    store.add(NOW - 5, incidents=[replace(fault, count=501)])
    store.add(NOW, incidents=[replace(fault, count=501, hint="Mend it.")])
    (today,) = incidents(store, NOW - DAY, NOW)
    assert today.count == 1
    assert today.hint == "Mend it."
    assert [each.count for each in incidents(store)] == [1, 500]
    assert [each.count for each in store.do(listing.by_cause_since, NOW - DAY, NOW)] == [1]
    assert [each.count for each in store.do(listing.by_cause_since, 0, NOW)] == [501]


def test_an_outage_is_kept_for_thirteen_months(store):
    store.add(NOW, status=replace(OOM, failure=Fault("nccl", "a\0b")))
    store.add(NOW + 5)
    store.do(prune, NOW + 397 * DAY)
    assert len(incidents(store)) == 1
    store.do(prune, NOW + 401 * DAY)
    assert incidents(store) == []


def test_only_a_model_that_burns_its_budget_is_found(store):
    spans = [
        Span(name, NOW, NOW + 600, True, Counts(requests=1000, failed=failed))
        for name, failed in (("burning", 150), ("warm", 140))
    ]
    store.do(counts.add, spans, NOW + 600)
    assert list(store.do(burn_rate.burning, 0.99, NOW + 600)) == ["burning"]
