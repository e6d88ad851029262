"""Routing weights, and the feeds that give them to load balancers."""

import subprocess

import pytest
from msgspec.structs import replace

from agent.schema.calibration import Calibration, Sustained, Workload
from agent.schema.health import Health, HealthState
from tests.control.reports import OOM, not_serving, report, serving, traffic
from tests.control.test_estimates import estimating, modelled
from tests.support.programs import outside_program, wait_for

NOW = 6000
STALLED = serving(1000, health=Health(HealthState.STALLED))
LOADING = not_serving(health=Health(HealthState.LOADING))


def weights(store, now, **statuses):
    for name, status in statuses.items():
        store.add(now, worker=name, status=status)
    return store.model(now).weights


def test_a_worker_that_restarts_four_times_slower_gets_a_fifth_by_degrees(store):
    fast = estimating(8, 1, rate=1000)
    assert weights(store, NOW, a=fast, b=fast) == {"a": 0.5, "b": 0.5}
    assert weights(store, NOW + 5, a=fast, b=LOADING) == {"a": 1, "b": 0}
    unmeasured = estimating(8, 1, rate=1000)
    unmeasured.estimate = None
    unmeasured.calibration.stale = True
    assert weights(store, NOW + 10, a=fast, b=unmeasured)["b"] == pytest.approx(1 / 3)
    assert weights(store, NOW + 20, a=fast, b=unmeasured)["b"] == 0.5
    slow = replace(unmeasured, estimate=estimating(2, 1).estimate)
    steps = [weights(store, NOW + at, a=fast, b=slow)["b"] for at in range(22, 60, 2)]
    assert steps == sorted(steps, reverse=True)
    assert steps[0] > 0.4
    assert steps[-1] == 0.2


@pytest.mark.parametrize(
    "status",
    [
        STALLED,
        replace(OOM, model="chat"),
        serving(1000, gpu={"lost": True}, health=Health(HealthState.DEGRADED)),
        serving(1000, health=Health(HealthState.ASLEEP)),
    ],
    ids=["stalled", "failed", "lost its GPU", "asleep"],
)
def test_who_loses_its_weight_at_once_and_does_not_regain_it_by_silence(store, status):
    weights(store, NOW, a=serving(1000), b=serving(1000))
    assert weights(store, NOW + 1, b=status) == {"a": 1, "b": 0}
    assert store.model(NOW + 1).serving == 1
    assert weights(store, NOW + 600, a=serving(1000)) == {"a": 1, "b": 0}


def test_weights_outlast_silence_a_goodbye_and_a_sidecar_s_restart(store):
    expected = {"a": 0.6, "b": 0.2, "c": 0.2}
    assert weights(store, NOW, a=serving(3000), b=serving(1000), c=serving(1000)) == expected
    store.add(NOW + 1, worker="b", status=serving(1000), goodbye=True)
    assert weights(store, NOW + 100, c=serving(1000)) == expected
    assert weights(store, NOW + 9000) == expected
    assert weights(store, NOW + 9100, c=not_serving())["c"] > 0


def test_a_worker_in_its_first_calibration_gets_an_average_weight(store):
    new = serving(health=Health(HealthState.CALIBRATING))
    found = weights(store, NOW, a=serving(3000), b=serving(1000), new=new)
    assert found["new"] == pytest.approx(1 / 3)


def test_a_very_slow_worker_gets_enough_to_be_measured_again(store):
    weights(store, NOW, a=estimating(1000, 1), b=estimating(1, 1))
    assert store.survey(NOW).shares == {"a": 1, "b": 0.02}


def test_twins_get_equal_weights_whatever_their_own_requests(store):
    found = weights(store, NOW, a=modelled(1, (700, 70)), b=modelled(1, (1400, 140)))
    assert found == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.01)


def test_calibrations_give_the_weights_while_traffic_gives_no_estimate(store):
    a, b = (serving(rate, recent=traffic(1), estimate=None) for rate in (3000, 1000))
    assert weights(store, NOW, a=a, b=b) == {"a": 0.75, "b": 0.25}
    assert store.model(NOW).capacity.requests_per_second is None


def test_image_servers_are_weighed_and_sized_by_their_calibrations(store):
    def making(rate):
        result = Calibration(sustained=Sustained(concurrency=1, images_per_second=rate))
        return serving(calibration=result, recent=traffic(1))

    assert weights(store, NOW, a=making(3), b=making(1)) == {"a": 0.75, "b": 0.25}
    model = store.model(NOW)
    assert model.capacity.images_per_second == 4
    assert model.load.images_per_second == 2
    assert model.workers_needed == 2


def test_a_request_with_many_inputs_counts_as_many_embeddings(store):
    sustained = Sustained(concurrency=4, embeddings_per_second=900)
    result = Calibration(sustained=sustained, workload=Workload(100, 0))
    weights(store, NOW, a=serving(calibration=result, recent=traffic(45, mean_prompt_tokens=1000)))
    model = store.model(NOW)
    assert model.capacity.requests_per_second == 90
    assert model.capacity.embeddings_per_second == 900
    assert model.load.embeddings_per_second == 450


def test_cost_is_that_of_the_capacity_within_the_latency_limits(store):
    # Calibration reached 1,000 tokens/s, and the limits allow 2 requests/s of 50 tokens.
    weights(store, NOW, a=estimating(2, 1, rate=1000, price_per_hour=3.6))
    assert store.model(NOW).usd_per_million_tokens == 10
    assert store.fleet(NOW)["a"].usd_per_million_tokens == 10


def test_two_models_at_one_path_are_two_models(api):
    for name, rate in (("small", 11_500), ("large", 1000)):
        api.post(report(worker=name, status=serving(rate, model="/mnt/models", served_model=name)))
    found = api.get("/api/v1/models?model=/mnt/models").json()["models"]
    assert {each["model"]: each["weights"] for each in found} == {
        "large": {"large": 1},
        "small": {"small": 1},
    }
    assert api.get("/api/v1/scale?model=/mnt/models").status_code == 400
    assert api.get("/api/v1/scale?model=large").json()["workers_needed"] == 1


def test_a_loading_worker_belongs_to_the_model_that_its_path_is_served_as(store):
    status = serving(1000, model="/mnt/models", served_model="small")
    new = replace(LOADING, model="/mnt/models")
    assert weights(store, NOW, a=status, new=new) == {"a": 1, "new": 0}


def test_a_gone_worker_loses_its_weight_when_another_model_gets_its_address(store):
    store.add(NOW, worker="old", status=serving(engine_url="http://10.0.0.1:8000"), goodbye=True)
    store.add(NOW + 9, worker="new", status=serving(model="b", engine_url="http://10.0.0.1:8000"))
    assert store.survey(NOW + 9).shares == {"old": 0, "new": 1}


def post_fleet(api, **more):
    statuses = {
        "fast": serving(3000, engine_url="http://127.0.0.1:8001"),
        "slow": serving(1000, engine_url="https://[::1]/v1"),
        "stalled": replace(STALLED, engine_url="http://127.0.0.1:8003"),
        **more,
    }
    return api.post(*(report(worker=name, status=status) for name, status in statuses.items()))


def test_a_receipt_gives_the_share_once_it_is_known(api):
    assert post_fleet(api).json()["requests"] == []
    commands = wait_for(lambda: post_fleet(api).json()["requests"])
    assert commands == [
        {"kind": "weigh", "worker": "fast", "share": 1},
        {"kind": "weigh", "worker": "slow", "share": 0.33},
        {"kind": "weigh", "worker": "stalled", "share": 0},
    ]
    recovered = api.post(report(2, worker="stalled", status=serving(1000))).json()["requests"]
    assert all(each["share"] > 0 for each in recovered)


def test_the_feeds_agree(api):
    post_fleet(api)
    listed = api.get("/api/v1/upstreams?model=chat").json()["upstreams"]
    assert [(each["engine_url"], each["weight"]) for each in listed] == [
        ("http://127.0.0.1:8001", 0.75),
        ("https://[::1]/v1", 0.25),
        ("http://127.0.0.1:8003", 0),
    ]
    labels = 'engine_url="http://127.0.0.1:8001",model="chat",worker="fast"'
    assert f"enginewatch_fleet_worker_weight{{{labels}}} 0.75" in api.get("/metrics").text
    assert api.get("/api/v1/upstreams/nginx?name=chat").text.splitlines() == [
        "upstream chat {",
        "    server 127.0.0.1:8001 weight=100;  # fast",
        "    server [::1]:443 weight=33;  # slow",
        "    server 127.0.0.1:8003 down;  # stalled",
        "}",
    ]
    assert api.get("/api/v1/upstreams/nginx?name=a{").status_code == 400
    assert api.get("/api/v1/upstreams/nginx?model=other").status_code == 404


def test_nginx_accepts_the_block_whatever_address_a_worker_reports(api, tmp_path):
    nginx = outside_program("nginx", "NGINX", "apt-get install nginx-light")
    bad = [
        "http://127.0.0.1:1; } server {",
        "http://127.0.0.1:1\n",
        "http://user:secret@127.0.0.1:1",
        "http://127.0.0.1:99999",
        "http://127.0.0.999",
        "http://[:::]:1",
        "http://unix:80",
        "http://$host",
        "ftp://127.0.0.1",
    ]
    post_fleet(api, **{f"bad-{at}": serving(1000, engine_url=url) for at, url in enumerate(bad)})
    block = api.get("/api/v1/upstreams/nginx").text
    assert "bad-" not in block
    assert "secret" not in api.get("/api/v1/upstreams").text
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {tmp_path / kind};\n" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        f"pid {tmp_path}/pid;\nevents {{}}\nhttp {{\naccess_log off;\n{folders}{block}}}\n"
    )
    command = [nginx, "-t", "-e", "stderr", "-c", tmp_path / "nginx.conf"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
