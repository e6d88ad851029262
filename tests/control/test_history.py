"""Recent figures, findings, per-minute history and its roll-ups."""

import html
import json
import re

import pytest
from msgspec.structs import replace

from agent.control.dashboard import bands, charts, trends
from agent.control.dashboard.periods import Period
from agent.control.storage import demand, history, rollups, series
from agent.control.storage.retention import prune
from agent.render import time_charts
from agent.schema.health import Health, HealthState
from agent.schema.status import Latencies, Requests
from tests.control.reports import (
    DEGRADED,
    FINDING,
    OOM,
    latency,
    report,
    serving,
    traffic,
)

DAY, START = 86400, 9000


def roll_up(store, now):
    assert any(not store.do(rollups.advance, now) for _ in range(100))


def samples(store, scope, name, seconds, now):
    return store.do(series.read, scope, name, seconds, now, 7).samples


def test_a_minute_keeps_the_traffic_the_errors_and_the_gpus(store):
    minute = traffic(2, 0.5, failed=6, error_ratio=0.05, kv_usage=0.4, mean_prompt_tokens=48)
    gpu = {"utilization": 0.9, "power": 300, "temperature": 70, "memory_used": 5}
    for now, errors in ((START - 5, 100), (START, 102), (START + 5, 106)):
        store.add(now, status=serving(gpu=gpu, last_minute=minute, errors={"timeout": errors}))
    first, figures = (each.figures for each in samples(store, "worker", "worker", 3600, START))
    assert first.errors_per_minute == 0
    assert figures.errors_per_minute == 6
    assert figures.requests_per_second == 2
    assert figures.failures_per_second == 0.1
    assert figures.latency["ttft"].p95 == 0.5
    assert figures.kv_usage == 0.4
    assert figures.waiting is None
    assert figures.gpu_utilization == 0.9
    assert figures.gpu_power == 300
    assert figures.gpu_temperature == 70


def test_a_minute_ends_with_its_last_report(store):
    for second in range(2, 65, 5):
        store.add(START + second, status=serving(last_minute=traffic(second)))
    found = samples(store, "worker", "worker", 3600, START + 62)
    assert [each.figures.requests_per_second for each in found] == [57, 62]


def test_traffic_is_unknown_until_the_sidecar_has_measured_some(store):
    status = serving(gpu={"power": 300}, recent=None, last_minute=None)
    for now, finished in ((START, 0), (START + 30, 10)):
        store.add(now, status=replace(status, requests=Requests(finished=finished)))
    (sample,) = samples(store, "worker", "worker", 3600, START + 30)
    assert sample.figures.requests_per_second is None
    assert sample.figures.gpu_power == 300


def test_roll_ups_add_workers_average_minutes_and_outlast_the_minutes(store, monkeypatch):
    monkeypatch.setattr(rollups, "_WORKERS_PER_TRANSACTION", 1)
    for minute, rate in enumerate((1, 3)):
        for name, p95, prompt in (("a", 1.0, 100), ("b", 4.0 * rate, 300)):
            recent = traffic(rate, p95, mean_prompt_tokens=prompt * rate)
            store.add(START + 60 * minute, worker=name, status=serving(last_minute=recent))
    roll_up(store, START + 1000)
    by_minute = samples(store, "model", "chat", 3600, START + 1000)
    assert [each.figures.requests_per_second for each in by_minute] == [2, 6]
    later = START + 30 * DAY
    store.do(prune, later)
    assert store.do(history.points, "a", 9) == []
    model, worker = (
        samples(store, scope, name, 31 * DAY, later)[0].figures
        for scope, name in (("model", "chat"), ("worker", "b"))
    )
    assert model.requests_per_second == 4
    assert worker.requests_per_second == 2
    assert model.mean_prompt_tokens == 500
    assert worker.mean_prompt_tokens == 750
    assert worker.latency["ttft"].mean == 5
    assert worker.latency["ttft"].p95 == 12
    store.do(prune, START + 36 * DAY)
    assert samples(store, "worker", "b", 99 * DAY, later) == []


def test_a_backlog_of_reports_is_rolled_up_again(store):
    status = serving(last_minute=traffic(1))
    store.add(START, worker="prompt", status=status)
    roll_up(store, START + 1000)
    store.add_backlog(
        START + 1000, [START, START + 1000], START + 1000, worker="late", status=status
    )
    roll_up(store, START + 1000)
    for seconds in (3600, 2 * DAY):
        (sample,) = samples(store, "model", "chat", seconds, START + 1000)
        assert sample.figures.requests_per_second == 2


def lines_of(chart):
    return {
        line["name"]: list(zip(line["x"], line["y"], strict=True)) for line in chart.figure["data"]
    }


def minutes(first, last):
    period = Period(START + 60 * first, START + 60 * last)
    return period, series.Grid(period.start, period.end, 60)


def test_a_line_has_a_gap_after_five_minutes_without_a_report(store):
    status = serving(last_minute=traffic(1), latency_limits={"ttft": 2})
    for minute in (0, 5, 11):
        store.add(START + 60 * minute, status=status)
    drawn = store.do(charts.of_worker, store.fleet(START)["worker"], [], *minutes(0, 12))
    latency_lines = lines_of(drawn.charts[0])
    assert [value for _, value in latency_lines["p95"]] == [1, 1, None, 1]
    assert latency_lines["limit"] == [(START, 2), (START + 720, 2)]


def test_a_finding_is_a_band_from_its_start_to_its_end_and_its_text_stays_text(store):
    finding = replace(FINDING, text="<b>", since=START + 10)
    for now, findings in ((START, []), (START + 60, [finding]), (START + 300, [])):
        store.add(now, status=serving(starts=1, findings=findings), interval=600)
    views = list(store.fleet(START + 300).values())
    # The period lies inside the finding.
    (band,) = store.do(bands.of_workers, views, minutes(2, 3)[1], START + 300)
    assert band == ("finding", START + 10, START + 300, "<b>")
    assert time_charts.as_data([band])[0]["text"] == "&lt;b&gt;"


def test_a_band_does_not_pass_off_some_of_its_workers_as_all(store, monkeypatch):
    monkeypatch.setattr(bands, "_MAX_EPISODES", 2)
    for name in "abc":
        store.add(START, worker=name, status=OOM)
    (incident,) = store.do(bands.incidents_in, minutes(0, 1)[0], START + 60)
    assert incident.summary.startswith("At least 2 workers, same OOM")


def test_an_outage_shows_as_lost_capacity_under_the_same_demand(store):
    working = serving(500, recent=traffic(8))
    for minute, status in enumerate((working, working, OOM)):
        store.add(now := START + 60 * minute, status=status, interval=60)
        store.survey(now)
        store.do(demand.store, store.surveyor.demand_since(now))
    first, second = store.do(charts.of_model, "chat", [], *minutes(0, 3)).leading
    assert [value for _, value in lines_of(first)["demand"]] == [8, 8, 8]
    assert [value for _, value in lines_of(first)["capacity"]] == [10, 10, 0]
    assert [value for _, value in lines_of(second)["serving"]] == [1, 1, 0]


def test_the_fleet_s_trend_adds_its_models_and_reads_a_bounded_number_of_rows(store, monkeypatch):
    for minute in range(6):
        for name, rate in (("a", 1), ("b", 2)):
            status = serving(model=name, recent=traffic(rate))
            store.add(now := START + 60 * minute, worker=name, status=status, interval=60)
        store.survey(now)
        store.do(demand.store, store.surveyor.demand_since(now))
    roll_up(store, START + 1000)
    for most, count in ((12, 6), (4, 2)):
        monkeypatch.setattr(trends, "_MAX_SAMPLES", most)
        workers, requests, *_ = store.do(trends.of_fleet, *minutes(0, 6)).charts
        assert [value for _, value in lines_of(workers)["serving"]] == [2] * count
        assert [value for _, value in lines_of(requests)["succeeded"]] == [3] * count


def test_findings_and_restart_changes_are_in_the_timeline_once(store):
    changes = ["KV cache: 23,296 to 768 tokens", "version: 1 to 2"]
    for now, findings in enumerate(([], [FINDING], [FINDING], []), START):
        store.add(now, status=serving(starts=2, restart_changes=changes, findings=findings))
    events = [(each.kind, each.text) for each in store.do(history.timeline, "worker", 99)]
    assert [each for each in events if each[0] not in ("start", "ready", "health")] == [
        ("finding_ended", "longer prompts"),
        ("finding", FINDING.text),
        ("change", "; ".join(changes)),
    ]


def test_a_degraded_worker_s_findings_are_its_evidence_and_sleep_ends_the_trouble(store):
    store.add(START, status=DEGRADED)
    trouble = store.fleet(START)["worker"].troubles["health"]
    assert trouble.evidence == [FINDING.text]
    assert trouble.hint == FINDING.hint
    store.add(START, status=serving(health=Health(HealthState.ASLEEP)))
    assert store.fleet(START)["worker"].troubles == {}


@pytest.mark.parametrize(
    ("other", "weights"),
    [
        (serving(), {"failing": 0, "other": 1}),
        (serving(fails_most_requests=True), {"failing": 0.5, "other": 0.5}),
        (serving(health=Health(HealthState.ASLEEP)), {"failing": 1, "other": 0}),
    ],
)
def test_a_worker_that_fails_most_requests_has_no_weight_unless_all_do(store, other, weights):
    store.add(START, worker="failing", status=replace(DEGRADED, fails_most_requests=True))
    store.add(START, worker="other", status=other)
    model = store.model(START)
    assert model.weights == weights


def test_the_pages_and_metrics_show_recent_figures_and_findings(api):
    recent = traffic(2, seconds=300, latency=Latencies(ttft=latency(1.7, estimated=True)))
    status = replace(DEGRADED, recent=recent, last_minute=recent, model="/m/../a b.gguf")
    api.post(report(status=status))
    link = html.unescape(re.search(r'href="(/model\?[^"]+)"', api.get("/").text)[1])
    for path in ("/", "/workers/worker", link):
        text = api.get(path).text
        assert "Last 5 min" in text
        assert "≈1.7 s" in text
        assert FINDING.text in text
    figure = re.search(r"id=\"chart-ttft\".*?data-figure='(.*?)'", api.get("/workers/worker").text)[
        1
    ]
    assert 1.7 in json.loads(figure)["data"][0]["y"]
    (sample,) = api.get("/api/v1/workers/worker/series").json()["samples"]
    assert sample["figures"]["latency"]["ttft"]["estimated"]
    metrics = api.get("/metrics").text
    assert 'fleet_finding{id="longer_prompts",worker="worker"} 1.0' in metrics
    assert 'fleet_workers{state="degraded"} 1.0' in metrics
    assert api.get("/model?name=absent").status_code == 404
