"""Against the real Alertmanager."""

import base64

import pytest
import yaml
from aiohttp import web
from msgspec.structs import replace

from agent.control.alerting.receivers import alertmanager
from agent.control.alerting.receivers.base import post_json
from agent.control.alerting.records import Alert
from agent.control.fleet.troubles import Trouble
from agent.control.fleet.views import Subject
from agent.schema.health import Health, HealthState
from tests.control.reports import OOM, post_of, report, serving
from tests.support.programs import TOKEN, bearer, free_port, http, outside_program, wait_for


def test_a_resolution_is_posted_at_once_and_again_for_five_minutes(servers):
    posts = []

    async def receive(request):
        posts.append([(request.path, each["endsAt"][-6:]) for each in await request.json()])
        return web.Response()

    target = alertmanager.Alertmanager(servers.scripted(receive))
    alert = Alert("a", "health", 0, None, True, Trouble(state="stalled"), Subject("a"), "stalled")
    for now, alerts in (
        (0, [alert]),
        (1, [alert]),
        (60, [alert]),
        (61, []),
        (62, []),
        (120, []),
        (400, []),
    ):
        assert servers.do(target.send(alerts, now, "", refresh=60)) is None
    assert posts == [[("/api/v2/alerts", end)] for end in ("04:00Z", "05:00Z", "01:01Z", "01:01Z")]


def test_a_password_is_sent_in_utf_8(servers):
    seen = []

    async def receive(request):
        seen.append(request.headers["Authorization"])
        return web.Response()

    url = servers.scripted(receive).replace("//", "//ops:密码%2F€@")
    assert servers.do(post_json(url, [])) is None
    assert seen == ["Basic " + base64.b64encode("ops:密码/€".encode()).decode()]


@pytest.mark.slow
def test_an_alert_fires_is_refreshed_changes_its_cause_and_resolves(programs, servers, tmp_path):
    program = outside_program(
        "prometheus-alertmanager", "ALERTMANAGER", "apt-get install prometheus-alertmanager"
    )
    routed, address = [], f"127.0.0.1:{free_port()}"

    async def receive(request):
        routed.extend(
            (each["status"], each["labels"]["cause"]) for each in (await request.json())["alerts"]
        )
        return web.Response()

    route = {"receiver": "test", "group_by": ["cause"], "group_wait": "0s", "group_interval": "1s"}
    receiver = {"name": "test", "webhook_configs": [{"url": servers.scripted(receive)}]}
    (tmp_path / "config.yml").write_text(yaml.dump({"route": route, "receivers": [receiver]}))
    options = ("--alertmanager", f"http://{address}", "--public-url", "https://control.example/")
    server = programs.server(*options, "--alert-wait", 0.2)

    def post(sequence, status):
        status = replace(status, model="chat", labels={"k8s.zone": "eu"})
        body = post_of(report(sequence, status=status, interval=600))
        http.post(f"{server.url}/api/v1/reports", json=body, headers=bearer(TOKEN))

    def active():
        return http.get(f"http://{address}/api/v2/alerts").json()

    post(1, OOM)
    server.says("Alertmanager at 127.0.0.1 failed")
    flags = {
        "config.file": tmp_path / "config.yml",
        "storage.path": tmp_path / "data",
        "web.listen-address": address,
        "cluster.listen-address": "",
    }
    programs.start(program, *(f"--{name}={value}" for name, value in flags.items()))
    (alert,) = wait_for(active)
    cause = "oom: CUDA out of memory"
    assert alert["labels"] == {
        "alertname": "WorkerUnhealthy",
        "severity": "critical",
        "cause": cause,
        "worker": "worker",
        "model": "chat",
        "label_k8s_zone": "eu",
    }
    assert alert["annotations"]["hint"] == "Lower it."
    assert alert["generatorURL"] == "https://control.example/workers/worker"
    wait_for(lambda: any(each["endsAt"] > alert["endsAt"] for each in active()))
    wait_for(lambda: ("firing", cause) in routed)
    post(2, serving(health=Health(HealthState.STALLED)))
    wait_for(lambda: {("resolved", cause), ("firing", "stalled")} <= set(routed))
    post(3, serving())
    wait_for(lambda: ("resolved", "stalled") in routed)
    assert active() == []
