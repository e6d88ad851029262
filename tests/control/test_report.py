"""The counts add up through restarts and gaps, and give the report on any period."""

import csv
import functools
import io

import pytest

from agent.control.alerting import alerts, outbox
from agent.control.incidents import listing
from agent.control.reports.building import report_of
from agent.control.reports.period import period_of
from agent.control.reports.table import as_csv
from agent.render.pages import render
from agent.schema.health import Health, HealthState
from agent.schema.status import Requests
from agent.schema.usage import Usage
from tests.control.reports import OOM, not_serving, serving

HOUR, DAY = 3600, 86400
NOW = 1000 * DAY
# A dollar for each second.
PRICE = 3600


@pytest.fixture
def database_name(tmp_path):
    """test_books.py has what may differ in PostgreSQL."""
    return str(tmp_path / "server.db")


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
    assert "0% to 100%</td>" in render("report.html", report=report(store))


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
