"""The export of metrics over OTLP: its settings, its messages, and receivers that fail."""

import asyncio
import json
import ssl

import msgspec
import pytest
import trustme
from aiohttp import web

from agent.errors import UsageError
from agent.reading.engine_state import EngineState
from agent.schema.hardware import Gpu
from agent.schema.health import Health
from agent.schema.histogram import CoarseHistogram
from agent.schema.status import LiveStatus
from agent.sidecar.metrics import Snapshot
from agent.sidecar.sinks.otlp.messages import Messages
from agent.sidecar.sinks.otlp.protobuf import rejected_points
from agent.sidecar.sinks.otlp.settings import read_settings
from agent.sidecar.sinks.otlp.sink import Receiver
from tests.support.logs import append, tgi_start, tgi_success
from tests.support.programs import free_port, wait_for

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"
BASE = {ENDPOINT: "http://collector:4318"}


@pytest.mark.parametrize(
    ("environment", "url"),
    [
        ({"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://a"}, None),
        (BASE | {"OTEL_SDK_DISABLED": "TRUE"}, None),
        (BASE | {"OTEL_METRICS_EXPORTER": "none"}, None),
        ({ENDPOINT: " "}, None),
        (BASE, "http://collector:4318/v1/metrics"),
        ({ENDPOINT: "https://a/otlp/?b=c"}, "https://a/otlp/v1/metrics?b=c"),
        (BASE | {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://a/b"}, "http://a/b"),
        ({"OTEL_METRICS_EXPORTER": "console, otlp"}, "http://localhost:4318/v1/metrics"),
    ],
)
def test_the_standard_variables_choose_the_address(environment, url):
    settings = read_settings(environment)
    assert (settings and settings.url) == url


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (ENDPOINT, "s3cr3t:4318"),
        (HEADERS, "s3cr3t"),
        (HEADERS, "key=s3cr3t%0d%0aHost: b"),
        (HEADERS, "Bearer s3cr3t=="),
        ("OTEL_METRIC_EXPORT_INTERVAL", "1.5s"),
        ("OTEL_EXPORTER_OTLP_METRICS_TIMEOUT", "0"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such.pem"),
    ],
)
def test_a_wrong_variable_is_named_without_its_value(name, value):
    with pytest.raises(UsageError, match=f"^{name} must") as raised:
        read_settings(BASE | {name: value})
    assert "s3cr3t" not in str(raised.value)


def snapshot_of(scraped=None, **facts):
    state = EngineState(backend="vllm", starts=2)
    status = LiveStatus(
        **msgspec.structs.asdict(state.status()), id="a", health=Health("ok"), **facts
    )
    histograms = msgspec.json.encode(({}, scraped or {}))
    return Snapshot(msgspec.json.encode(status), histograms, {}, True, "ok", 0)


def metrics_in(request):
    (resource,) = request["resourceMetrics"]
    return {metric["name"]: metric for metric in resource["scopeMetrics"][0]["metrics"]}


def test_an_engine_s_own_buckets_are_kept_and_each_is_counted_alone():
    ttft = CoarseHistogram([(0, 0.3, 2), (0.3, 0.5, 0), (0.5, None, 1)], 1.25)
    metrics = metrics_in(Messages({}).request(snapshot_of({"ttft": ttft}), 7))
    (point,) = metrics["gen_ai.server.time_to_first_token"]["histogram"]["dataPoints"]
    assert point["explicitBounds"] == [0.3, 0.5]
    assert point["bucketCounts"] == [2, 0, 1]
    assert point["count"] == 3
    assert point["sum"] == 1.25


def test_gpus_have_the_hardware_conventions_names_and_the_unknown_is_left_out():
    gpu = Gpu(id="GPU-1", utilization=0.5, memory_used=3, ecc_uncorrected=2)
    metrics = metrics_in(Messages({}).request(snapshot_of(gpus=[gpu]), 7))
    hardware = {name for name in metrics if name.startswith("hw.")}
    assert hardware == {"hw.gpu.utilization", "hw.gpu.memory.usage", "hw.errors"}
    assert metrics["hw.gpu.memory.usage"]["sum"]["isMonotonic"] is False
    (errors,) = metrics["hw.errors"]["sum"]["dataPoints"]
    assert errors["asDouble"] == 2
    assert {"key": "error.type", "value": {"stringValue": "uncorrected"}} in errors["attributes"]


def test_a_total_starts_at_its_first_point_after_the_log_s_history():
    messages = Messages({})
    name = "enginewatch.engine_starts"
    assert name not in metrics_in(messages.request(snapshot_of(catching_up=True), 5))
    messages.request(snapshot_of(), 7)
    (point,) = metrics_in(messages.request(snapshot_of(), 9))[name]["sum"]["dataPoints"]
    assert (point["startTimeUnixNano"], point["timeUnixNano"]) == ("7", "9")


def test_a_binary_reply_can_tell_of_rejected_points():
    assert rejected_points(bytes.fromhex("0a06 08ac02 120178")) == 300
    assert rejected_points(bytes.fromhex("0a03 120178")) is None
    assert rejected_points(b"") is None


def exporting(programs, url, interval=200, **variables):
    append(log := programs.folder / "engine.log", [*tgi_start(), tgi_success()])
    environment = {
        ENDPOINT: url,
        HEADERS: "Authorization=Basic%20s3cr3t==, x-tenant = a",
        "OTEL_METRIC_EXPORT_INTERVAL": str(interval),
    }
    return programs.sidecar("--log", log, "--id", "w1", env=environment | variables), log


def test_a_receiver_that_hangs_or_refuses_delays_nothing_and_no_header_is_shown(programs, servers):
    posts = []
    replies = [None]

    async def receive(request):
        posts.append((request.path, request.headers, await request.json()))
        while replies[-1] is None:
            await asyncio.sleep(0.05)
        status, body = replies[-1]
        return web.json_response(body, status=status)

    url = servers.scripted(receive)
    sidecar, log = exporting(programs, url, OTEL_EXPORTER_OTLP_TIMEOUT="600000")
    path, headers, _ = wait_for(lambda: posts)[0]
    assert path == "/v1/metrics"
    assert headers["Authorization"] == "Basic s3cr3t=="
    assert headers["x-tenant"] == "a"
    append(log, [tgi_success()])
    sidecar.until(lambda status: status["requests"]["finished"] == 2)
    assert len(posts) == 1

    rejection = {"partialSuccess": {"rejectedDataPoints": "3", "errorMessage": "s3cr3t"}}
    for reply, warning in (((401, "s3cr3t"), HEADERS), ((200, rejection), "rejected 3 of")):
        replies.append(reply)
        status = sidecar.until(lambda status, words=warning: words in str(status["warnings"]))
        assert "s3cr3t" not in json.dumps(status) + sidecar.stderr

    replies.append((200, {}))
    sidecar.until(lambda status: "OTLP" not in str(status["warnings"]))
    assert metrics_in(posts[-1][2])["enginewatch.requests"]["sum"]["dataPoints"][0]["asDouble"] == 2
    replies.append(None)
    assert sidecar.stop() == 0


def test_mutual_tls_uses_the_variables_files(servers, tmp_path):
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    client = authority.issue_cert("sidecar.example")
    files = {
        "CERTIFICATE": authority.cert_pem,
        "CLIENT_CERTIFICATE": client.cert_chain_pems[0],
        "CLIENT_KEY": client.private_key_pem,
    }

    async def receive(request):
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/v1/metrics", receive)
    environment = {ENDPOINT: servers.app(app, tls=tls)}
    problems = []
    for name, pem in files.items():
        problems.append(Receiver(read_settings(environment)).check())
        pem.write_to_path(tmp_path / name)
        environment[f"OTEL_EXPORTER_OTLP_{name}"] = str(tmp_path / name)
    assert "certificate is not trusted" in problems[0]
    assert all(problems)
    assert Receiver(read_settings(environment)).check() is None


def test_a_wrong_variable_is_a_warning_since_it_may_be_the_engine_s(programs):
    sidecar, _ = exporting(programs, "http://127.0.0.1:1", OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    status = sidecar.until(lambda status: status["phase"] == "ready")
    assert "OTEL_EXPORTER_OTLP_PROTOCOL must be" in str(status["warnings"])


def test_doctor_names_a_receiver_that_is_down_without_the_rest_of_its_address(programs):
    append(log := programs.folder / "engine.log", tgi_start())
    address = f"127.0.0.1:{free_port()}"
    environment = {ENDPOINT: f"http://user:s3cr3t@{address}/s3cr3t"}
    done = programs.run("doctor", "--log", log, "--engine-url", "none", "--json", env=environment)
    (check,) = [check for check in json.loads(done.stdout)["checks"] if check["name"] == "otlp"]
    assert check["detail"] == f"Cannot reach the OTLP receiver at {address}: connection refused."
