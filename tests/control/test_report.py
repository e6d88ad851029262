"""The counts add up through restarts and gaps, and give the report on any period."""

import csv
import functools
import io
import random

import pytest

from agent.control.alerting import alerts, outbox
from agent.control.fleet.counts import Counts, Span
from agent.control.incidents import listing
from agent.control.reports.building import report_of
from agent.control.reports.period import period_of
from agent.control.reports.table import as_csv
from agent.control.storage import counts, rollups, totals
from agent.control.storage.retention import prune
from agent.render.pages import render
from agent.schema.health import Health, HealthState
from agent.schema.status import Requests
from agent.schema.usage import Usage
from tests.control.reports import OOM, not_serving, serving

HOUR, DAY = 3600, 86400
NOW = 1000 * DAY
# A dollar for each second.
PRICE = 3600


def used(requests, failed=0, late=0, status=serving, **fields):
    usage = Usage(requests, failed, late, late, late, 0, 100 * requests)
    return status(**{"usage": usage, "price_per_hour": PRICE, "starts": 1} | fields)


def down(requests, state, **fields):
    return used(requests, status=not_serving, health=Health(state), **fields)


def report(store, start=NOW, end=NOW + DAY, now=None, objective=0.99):
    return store.do(report_of, start, end, now or end, objective)


def model(store, *period):
    (only,) = report(store, *period).models
    return only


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


def test_a_repeated_report_and_totals_that_fall_back_count_nothing_twice(store):
    for second, requests in enumerate((0, 50, 30, 50, 70)):
        for _ in range(2):
            store.add(NOW + 5 * second, sequence=second, status=used(requests))
    assert model(store).requests == 70


def test_what_was_served_while_the_sidecar_was_away_is_spread_over_that_time(store):
    store.add(NOW, status=used(0), goodbye=True)
    store.add(NOW + HOUR - 1, status=down(0, HealthState.UNKNOWN, catching_up=True))
    store.add(NOW + HOUR, status=used(7200))
    found = model(store)
    assert found.requests == 7200
    assert found.peak_requests_per_second == 2
    assert found.availability == 1
    assert found.usd == HOUR


@pytest.mark.parametrize(
    ("gap", "goodbye", "paid"),
    [(60, True, 60), (8 * HOUR, True, 0), (8 * HOUR, False, 8 * HOUR), (3 * DAY, False, 0)],
)
@pytest.mark.parametrize("epoch", ["first", "fresh"])
def test_a_gap_is_paid_for_unless_the_worker_was_switched_off(store, gap, goodbye, paid, epoch):
    store.add(NOW, status=used(0))
    store.add(NOW + 10, status=used(40), goodbye=goodbye)
    kept = 40 if epoch == "first" else 0
    store.add(NOW + 10 + gap, epoch=epoch, status=down(kept, HealthState.LOADING, starts=2))
    store.add(NOW + 20 + gap, epoch=epoch, status=used(kept, starts=2))
    store.add(NOW + 30 + gap, epoch=epoch, status=used(kept + 5, starts=2))
    found = model(store, NOW, NOW + 4 * DAY)
    assert found.requests == 45
    assert found.usd == 30 + paid
    assert found.served_seconds == 20


def test_a_first_start_is_paid_for_by_the_model_that_it_comes_to_serve(store):
    store.add(NOW, status=down(0, HealthState.LOADING))
    store.add(NOW + 10, status=down(0, HealthState.LOADING, model="/weights"))
    store.add(NOW + 20, status=used(0, model="/weights", served_model="chat"))
    found = model(store)
    assert found.model == "chat"
    assert found.usd == 20


def test_a_stall_is_downtime_from_its_start_and_not_from_its_detection(store):
    waiting = functools.partial(serving, requests=Requests(open=3))
    store.add(NOW, status=used(0))
    for second in range(10, 70, 10):
        store.add(NOW + second, status=used(10, status=waiting))
    stall = {"health": Health(HealthState.STALLED), "health_since": NOW + 10}
    store.add(NOW + 70, status=used(10, **stall))
    store.add(NOW + 80, status=used(13))
    store.add(NOW + 100, status=used(20))
    assert model(store).availability == 0.3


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


@pytest.mark.parametrize(("goodbye", "availability"), [(False, 0.1), (True, 1)])
def test_a_model_whose_workers_vanish_is_down_unless_they_were_shut_down(
    store, goodbye, availability
):
    store.add(NOW, status=used(0))
    store.add(NOW + 10, status=used(5), goodbye=goodbye)
    for second in (40, 100):
        store.review(alerts.Rules(5, []), NOW + second)
    assert model(store).availability == availability


def test_what_is_unknown_is_null_and_has_a_note(store):
    for second in (0, 10):
        store.add(NOW + second, worker="old", status=serving(model="old", price_per_hour=PRICE))
        store.add(NOW + second, worker="free", status=used(second, price_per_hour=None))
        untimed = Usage(requests=second, untimed=second)
        store.add(NOW + second, worker="untimed", status=serving(model="untimed", usage=untimed))
    free, old, untimed = report(store).models
    assert free.usd is None
    assert free.usd_per_million_tokens is None
    assert "--price-per-hour" in free.notes[0]
    assert old.requests is None
    assert old.output_tokens is None
    assert old.usd == 10
    assert "earlier release" in old.notes[0]
    assert untimed.good_ratio is None
    assert untimed.good_ratio_range == (0, 1)
    assert untimed.output_tokens is None


def test_the_cost_of_a_token_leaves_out_workers_whose_price_or_tokens_are_unknown(store):
    for second in (0, 10):
        store.add(NOW + second, worker="old", status=serving(price_per_hour=PRICE))
        store.add(NOW + second, worker="free", status=used(second, price_per_hour=None))
        store.add(NOW + second, worker="whole", status=used(second))
    found = model(store)
    assert found.usd == 20
    assert found.usd_per_million_tokens == 10 / 1000 * 1e6


def test_an_objective_within_the_range_of_the_buckets_is_neither_met_nor_missed(store):
    store.add(NOW, status=serving(usage=Usage(0)))
    store.add(NOW + 5, status=serving(usage=Usage(1000, 1, 6, 4, 19)))
    found = model(store)
    assert found.good_ratio == 0.993
    assert found.good_ratio_range == (0.98, 0.995)
    assert found.objective_met is None
    assert found.figures["Good requests"] == "98% to 99.5%"
    assert "Between 4 and 19 requests were late." in found.notes[0]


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


class Traffic:
    """One worker with 100 requests a minute, whose alerts are reviewed every minute."""

    def __init__(self, store, objective=0.99):
        self.store, self.now, self.requests, self.late = store, NOW, 0, 0
        self.rules = alerts.Rules(5, ["hook"], objective=objective)

    def told_in(self, minutes, late, requests=100):
        told = []
        for _ in range(minutes):
            self.now += 60
            self.requests += requests
            self.late += late
            self.store.add(self.now, interval=60, status=used(self.requests, late=self.late))
            self.store.review(self.rules, self.now)
            while delivery := self.store.do(outbox.claim, "hook", self.now):
                told.append(delivery.notice.text.partition("\n")[0])
                self.store.do(outbox.finish, delivery)
        return told


def test_the_budget_alert_needs_both_windows_and_ends_with_the_short_one(store):
    traffic = Traffic(store)
    assert traffic.told_in(60, late=0) == []
    assert traffic.told_in(8, late=100) == []
    (firing,) = traffic.told_in(2, late=100)
    assert firing.startswith(
        "Model chat has a high burn rate: 17% of its requests in the last hour"
    )
    assert traffic.told_in(8, late=0) == ["Resolved: chat: high burn rate."]
    (incident,) = store.do(listing.between, NOW, traffic.now, traffic.now).incidents
    assert incident.state == "high_burn_rate"
    assert incident.duration == 360


@pytest.mark.parametrize(
    ("objective", "late", "requests", "notices"),
    [(0.99, 10, 100, 0), (0.999, 2, 100, 1), (0.5, 100, 100, 1), (0.99, 1, 1, 0)],
)
def test_the_budget_alert_follows_the_objective(store, objective, late, requests, notices):
    assert len(Traffic(store, objective).told_in(5, late, requests)) == notices


def test_a_model_s_name_stays_text_in_the_csv_and_the_page(store):
    name = "=cmd|<script>alert(1)</script>"
    store.add(NOW, status=used(0, model=name))
    store.add(NOW + 10, status=used(200, failed=1, model=name))
    store.add(NOW + 15, status=OOM)
    made = report(store)
    (row,) = csv.DictReader(io.StringIO(as_csv(made)))
    assert row["model"] == f"'{name}"
    assert row["good_ratio"] == "0.995"
    assert row["incidents"] == "1"
    assert row["from"] == "1972-09-27T00:00:00Z"
    page = render("report.html", report=made)
    assert "<script" not in page
    assert "1 of 1 model met the objective." in page
    assert "99.5%" in page
    assert "CUDA out of memory" in page


@pytest.mark.parametrize(
    ("given", "period"),
    [
        ((None, None, None), (2e9 - DAY, 2e9)),
        (("1h30m", None, None), (2e9 - 5400, 2e9)),
        (("90", None, None), (2e9 - 90, 2e9)),
        ((None, "2026-11", "2026-12"), (1793491200, 1796083200)),
        ((None, "2026-11-01T01:00+01:00", "1796083200.5"), (1793491200, 1796083200.5)),
        ((None, "2026-11-01 00:00:00Z", "2099-01-01"), (1793491200, 2e9)),
    ],
)
def test_a_period_as_people_write_it(given, period):
    assert period_of(*given, 2e9) == period


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ("since=12x", "'12x' is not a duration"),
        ("since=0", "'0' is not a duration"),
        ("since=nan", "'nan' is not a duration"),
        ("from=yesterday", "'yesterday' is not a time"),
        ("from=2026", "'2026' is not a time"),
        ("from=2020-02&to=2020-01", "must start before it ends"),
        ("from=9999-01-01", "starts in the future"),
        ("since=1h&from=2020-01", "either since, or from and to"),
        ("to=2020-01", "no start"),
    ],
)
def test_a_bad_period_is_refused_with_the_reason(query, error):
    given = dict(part.split("=") for part in query.split("&"))
    with pytest.raises(ValueError, match=error):
        period_of(given.get("since"), given.get("from"), given.get("to"), 2e9)
