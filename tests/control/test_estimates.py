"""The fleet's figures from the workers' own estimates."""

import pytest
from msgspec.structs import replace

from agent.analysis.capacity.prediction import predict
from agent.schema.capacity import Costs, Estimate, Mix, PerformanceModel
from parsers.events import Load
from tests.control.reports import report, serving, traffic


def estimating(capacity, arrivals, lengths=(3000, 50), rate=None, **more):
    mix = Mix(*lengths)
    estimate = Estimate(requests_per_second=capacity, basis="traffic", workload=mix)
    recent = traffic(
        min(arrivals, capacity),
        arrivals_per_second=arrivals,
        mean_prompt_tokens=mix.input_tokens,
        mean_output_tokens=mix.output_tokens,
    )
    return serving(rate, estimate=estimate, recent=recent, **more)


def modelled(slowness=1.0, lengths=(1000, 100), rate=None, **more):
    costs = Costs(step=0.01 * slowness, prefill_token=1e-4 * slowness, sequence=2e-4 * slowness)
    model = PerformanceModel(costs=costs, slots=32, model_error=0.2)
    found = predict(model, Mix(*lengths))
    status = estimating(found.requests_per_second, 1, lengths, rate, **more)
    status.estimate = replace(status.estimate, low=found.low, high=found.high, model=model)
    return status


def fleet_of(store, *statuses):
    for number, status in enumerate(statuses):
        store.add(1000, worker=f"w{number}", status=status)
    return store.fleet(1000)


def model_of(store, *statuses):
    fleet_of(store, *statuses)
    return store.model(1000)


@pytest.mark.parametrize("waiting", [0, 30, 3000])
def test_an_overloaded_worker_needs_one_more_whatever_its_backlog(store, waiting):
    load = Load(running=4, waiting=waiting)
    model = model_of(store, estimating(2.0, 2.6, rate=1000, load=load))
    assert model.workers_needed == 2
    assert model.utilization == 1.3
    assert model.basis == "estimate"
    assert model.capacity.output_tokens_per_second == 100
    assert model.headroom.output_tokens_per_second == -30
    shortage = store.survey(1000).shortages["chat"]
    assert shortage.evidence == ["Demand is 2.6 requests/s, and capacity is 2."]


def test_a_worker_without_an_estimate_counts_as_an_average_one(store):
    unknown = serving(recent=traffic(6, arrivals_per_second=6))
    model = model_of(store, estimating(10, 6), estimating(20, 6), unknown)
    assert model.without_estimate == 1
    assert model.capacity.requests_per_second == 45
    assert model.utilization == 0.4


def test_an_idle_workers_estimate_for_short_prompts_adds_no_capacity_for_long_ones(store):
    model = model_of(store, estimating(2, 1.8), estimating(500, 0, (256, 64)))
    assert model.capacity.requests_per_second == 4
    assert model.workers_needed == 2


def test_short_requests_on_one_worker_do_not_hide_long_ones_on_another(store):
    model = model_of(store, estimating(1, 0.9), estimating(100, 90 / 9, (50, 10)))
    assert model.utilization == 0.5


def test_utilization_is_unknown_if_the_sidecar_cannot_estimate_for_its_traffic(store):
    recent = traffic(4, arrivals_per_second=4, mean_output_tokens=8)
    model = model_of(store, serving(1000, recent=recent, estimate=None))
    assert model.utilization is None
    assert model.workers_needed is None
    assert model.headroom.requests_per_second is None


@pytest.mark.parametrize("mark", [{"limited_by": "budget"}, {"spread": 0.16}])
def test_a_marked_calibration_is_not_capacity_and_makes_nobody_slow(store, mark):
    marked = serving(100, estimate=None)
    marked.calibration.sustained = replace(marked.calibration.sustained, **mark)
    fleet = fleet_of(store, marked, serving(1000), serving(1000), serving(1000))
    model = store.model(1000)
    assert model.calibrated == 3
    assert model.capacity.output_tokens_per_second == 4000
    assert fleet["w0"].standing.slow is False
    assert model.weights["w0"] == 0.25


@pytest.mark.parametrize("rate", [None, 1000], ids=["never calibrated", "slow since calibration"])
def test_a_busy_worker_is_found_slow_by_its_model(store, rate):
    slow = modelled(1 / 0.6, (1100, 95), rate, gpu={"power_limit": 250})
    fleet = fleet_of(store, slow, *(modelled(each, rate=rate) for each in (0.97, 1, 1.03)))
    assert [worker.standing.slow for worker in fleet.values()] == [True, False, False, False]
    trouble = fleet["w0"].troubles["speed"]
    assert trouble.text == "w0 gives 61% of its 3 twins; power capped at 250 W"
    assert trouble.evidence[0].startswith("For prompts of 1,000 tokens and replies of 100,")


@pytest.mark.parametrize(
    "status",
    [
        modelled(1, (1900, 180)),
        modelled(3, (8000, 100)),
        modelled(1.2),
        modelled(2, gpu={"name": "A100"}),
    ],
    ids=["longer requests", "far longer requests", "within the range", "another GPU"],
)
def test_what_a_model_does_not_call_slow(store, status):
    assert "speed" not in fleet_of(store, status, modelled(), modelled(), modelled())["w0"].troubles


def test_a_nonsensical_model_spoils_no_page(api):
    broken = modelled()
    broken.estimate.model = replace(broken.estimate.model, costs=Costs(step=-1))
    broken.estimate.workload = Mix(1000, 100, cached_tokens=1e300)
    api.post(
        *(
            report(worker=f"w{n}", status=each)
            for n, each in enumerate([broken, modelled(2), *[modelled()] * 3])
        )
    )
    assert "w1</a></b> gives 50% of its 3 twins" in api.get("/").text
    assert "requests/s of this traffic" in api.get("/workers/w1").text
    assert api.get("/workers/w0").status_code == 200


def test_the_autoscalers_route_always_gives_a_number(api):
    def scale(name):
        return api.get(f"/api/v1/scale?model={name}").json()

    assert scale("short") == {"workers_needed": 1, "is_known": False}
    api.post(*(report(worker=name, status=serving(served_model="short")) for name in "ab"))
    assert scale("short") == {"workers_needed": 2, "is_known": False}
    api.post(
        *(report(2, worker=name, status=estimating(2, 2.6, served_model="short")) for name in "ab")
    )
    assert scale("short") == scale("chat") == {"workers_needed": 4, "is_known": True}
    assert api.get("/api/v1/models?model=short").json()["models"][0]["model"] == "short"
    api.post(report(worker="c", status=serving(model="other")))
    assert api.get("/api/v1/scale").status_code == 400
