import pytest
from msgspec.structs import replace

from agent.control.alerting import alerts
from agent.control.fleet.groups import by_cause, open_cases
from agent.control.incidents import listing
from agent.schema.hardware import Gpu, GpuError
from agent.schema.health import Health, HealthState
from agent.schema.histogram import CoarseHistogram, Histogram
from agent.schema.problems import Fault, Incident
from agent.schema.status import Latencies
from tests.control.reports import OOM, OUTPUT_TOKENS, report, serving, traffic


def standing(store, status, twins=(1000, 1010, 990)):
    for number, rate in enumerate(twins):
        store.add(1000, worker=f"twin-{number}", status=serving(rate))
    store.add(1000, worker="gpu-117", status=status)
    return store.fleet(1000)["gpu-117"].standing


def test_the_sentence(store):
    slow = serving(610, gpu={"power_limit": 250}, price_per_hour=0.438)
    found = standing(store, slow, twins=[1000] * 14)
    assert (
        found.sentence
        == "gpu-117 gives 61% of its 14 twins; power capped at 250 W; $4.10 a day lost"
    )
    assert store.fleet(1000)["gpu-117"].usd_per_million_tokens == pytest.approx(0.1995, abs=1e-4)
    assert sum(view.standing.slow for view in store.fleet(1000).values()) == 1


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (serving(600, gpu={"throttle_reasons": ["thermal"], "temperature": 91}), "thermal throttling, now 91 °C"),
        (serving(600, gpu={"pcie_width": 4}), "PCIe link at x4, not x16"),
        (serving(600, gpu={"errors": [GpuError("Xid 79", is_fault=True)]}), "GPU error Xid 79"),
        (serving(600, engine_version="0.31"), "it runs vLLM 0.31, not 0.32"),
        (serving(600, gpu={"throttle_reasons": ["power_cap"]}), "no cause is known"),
    ],
)  # fmt: skip
def test_the_likely_reason(store, status, words):
    assert standing(store, status).sentence.endswith(f"twins; {words}")


@pytest.mark.parametrize(
    ("status", "twins"),
    [
        (serving(600), [1000]),
        (serving(930), [1000, 1000]),
        (serving(700, spread=0.15), [1000, 1000]),
        (serving(700), [750, 880, 1000, 1150, 1300]),
        (serving(600, gpu={"name": "A100"}), [1000, 1000]),
        (serving(600, model="other"), [1000, 1000]),
        (serving(600, settings={"dtype": "float32"}), [1000, 1000]),
    ],
    ids=["too few", "close", "noisy worker", "noisy twins", "gpu", "model", "settings"],
)
def test_what_is_not_called_slow(store, status, twins):
    assert not standing(store, status, twins).slow


def test_only_the_engine_s_own_gpus_make_a_twin(store):
    status = serving(600)
    status.gpus.append(Gpu(name="A100", used=False))
    assert standing(store, status).slow


def test_a_worker_below_its_own_past_even_after_a_new_epoch(store):
    store.add(1000, status=serving(1000))
    store.add(1001, epoch="second", status=serving(700, engine_version="0.33"))
    sentence = store.fleet(1001)["worker"].standing.sentence
    assert sentence == "worker gives 70% of what it gave before; it runs vLLM 0.33, not 0.32"


def test_the_same_fault_with_other_numbers_is_one_group(store):
    for number in range(9):
        message = (
            f"CUDA out of memory. Tried to allocate {number}.5 {'MG'[number % 2]}iB on GPU {number}"
        )
        failure = Fault(kind="oom", message=message)
        store.add(1000, worker=f"gpu-{number}", status=replace(OOM, failure=failure))
    store.add(1000, worker="other", status=replace(OOM, failure=Fault(kind="nccl")))
    store.add(900, worker="well", incidents=[Incident("cuda", number=1, fatal=True)])
    store.review(alerts.Rules(5, []), 1000)
    store.add(1000, worker="well", incidents=[Incident("crash", number=2, historical=True)])
    views = list(store.fleet(1000).values())
    standing_now = ["9 workers, same OOM, all on vLLM 0.32", "other: nccl"]
    assert [group.summary for group in by_cause(open_cases(views))] == standing_now
    recent = store.do(listing.by_cause_since, 0, 1000)
    assert [group.summary for group in recent] == [*standing_now, "well: silent", "well: cuda"]


def test_capacity_load_weights_and_workers_needed(api):
    statuses = {
        "fast": serving(3000, recent=traffic(2000 / OUTPUT_TOKENS)),
        "slow": serving(1000, recent=traffic(1000 / OUTPUT_TOKENS)),
        "new": serving(recent=traffic(600 / OUTPUT_TOKENS)),
        "down": serving(2000, recent=traffic(1), health=Health(HealthState.STALLED)),
        "apart": serving(model="other"),
    }
    api.post(*(report(worker=name, status=status) for name, status in statuses.items()))
    chat, other = api.get("/api/v1/models").json()["models"]
    assert chat["workers"] == 4
    assert chat["serving"] == 3
    assert chat["calibrated"] == 2
    figures = [chat[name]["output_tokens_per_second"] for name in ("capacity", "load", "headroom")]
    assert figures == [6000, 3650, 2350]
    assert chat["utilization"] == pytest.approx(3650 / 6000, abs=1e-4)
    assert chat["workers_needed"] == 3
    assert chat["weights"] == pytest.approx({"fast": 3 / 6, "slow": 1 / 6, "new": 2 / 6, "down": 0})
    assert other["capacity"]["requests_per_second"] is None
    assert other["workers_needed"] is None
    (strict,) = api.get("/api/v1/models?model=chat&target_utilization=0.3").json()["models"]
    assert strict["workers_needed"] == 7
    assert api.get("/api/v1/models?target_utilization=0").status_code == 400
    assert 'enginewatch_fleet_needed_workers{model="chat"} 3.0' in api.get("/metrics").text


def test_fleet_percentiles_are_of_all_requests_and_no_mean_of_workers(api):
    for name, seconds, count in (("quick", 0.1, 970), ("slow", 10.0, 30)):
        (histogram := Histogram()).observe(*[seconds] * count)
        histograms = {"e2e": histogram}
        scraped = {"ttft": CoarseHistogram([(0, 1, count), (1, None, 0)], count / 2)}
        api.post(
            report(worker=name, status=serving(), histograms=histograms, scraped_histograms=scraped)
        )
    latency = api.get("/api/v1/models").json()["models"][0]["latency"]
    e2e, ttft = latency["e2e"], latency["ttft"]
    assert (e2e["count"], e2e["p95"], e2e["p99"]) == pytest.approx((1000, 0.1, 10), rel=0.02)
    assert ttft["count"] == 1000
    assert ttft["p50"] == pytest.approx(0.5, abs=1 / 32)
    assert ttft["approximate"] is True
    assert latency["queue"] is None


def test_stored_histograms_lag_by_at_most_a_hundredth_or_a_minute(store):
    def merged_after(now, count):
        (histogram := Histogram()).observe(*[1.0] * count)
        latency = Latencies(e2e=histogram.summary())
        store.add(now, status=serving(latency=latency), histograms={"e2e": histogram})
        store.do(store.surveyor.merge_latencies, store.survey(now))
        return store.surveyor.latencies["chat"]["e2e"].count

    reports = ((600, 1000), (605, 1005), (610, 1020), (615, 1021), (660, 1021))
    assert [merged_after(*each) for each in reports] == [1000, 1000, 1020, 1020, 1021]
