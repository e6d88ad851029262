"""What real receivers make of the export: the collector Rotel, and VictoriaMetrics."""

import os
import re

import pytest

from tests.sidecar.test_otlp import exporting
from tests.support.logs import append, tgi_success
from tests.support.programs import free_port, http, outside_program, wait_for

pytestmark = pytest.mark.slow
each_protocol = pytest.mark.parametrize("protocol", ["http/json", "http/protobuf"])


def serve_five_requests(programs, url, protocol):
    """Each takes 1.5 s and gives 10 tokens. The receiver is down until then."""
    variables = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "chat",
    }
    sidecar, log = exporting(programs, url, **variables)
    append(log, [tgi_success()] * 4)
    sidecar.until(lambda status: "Cannot reach the OTLP receiver" in str(status["warnings"]))
    sidecar.until(lambda status: status["requests"]["finished"] == 5)
    return sidecar


def start_rotel(programs, address, *options):
    program = outside_program("rotel-agent", "ROTEL", "pip install rotel")
    listeners = (
        "--otlp-http-endpoint",
        address,
        "--otlp-grpc-endpoint",
        f"127.0.0.1:{free_port()}",
    )
    return programs.start(program, "start", *listeners, *options)


@each_protocol
def test_a_collector_decodes_what_the_sidecar_counted(programs, protocol):
    address = f"127.0.0.1:{free_port()}"
    sidecar = serve_five_requests(programs, f"http://{address}", protocol)
    printing = ("--debug-log", "metrics", "--debug-log-verbosity", "detailed")
    rotel = start_rotel(programs, address, "--exporter", "blackhole", *printing)

    def printed(name):
        """The latest whole entry of a metric."""
        entry = rf"Name: {re.escape(name)}\n(.*?)\nMetric #"
        return wait_for(lambda: re.findall(entry, rotel.stdout + rotel.stderr, re.DOTALL))[-1]

    duration = printed("gen_ai.server.request.duration")
    assert "Count: 5\nSum: 7.5" in duration
    assert "ExplicitBounds #8: 2.56" in duration
    assert "Buckets #8, Count: 5" in duration
    assert "AGGREGATION_TEMPORALITY_CUMULATIVE" in duration
    assert "gen_ai.provider.name: Str(tgi)" in duration
    assert "gen_ai.request.model: Str(acme/chat)" in duration
    tokens = printed("enginewatch.output_tokens")
    assert "IsMonotonic: true" in tokens
    assert re.search(r"Value: 50\b", tokens)
    sidecar.until(lambda status: "OTLP" not in str(status["warnings"]))


@each_protocol
@pytest.mark.skipif("VICTORIA_METRICS" not in os.environ, reason="needs VICTORIA_METRICS")
def test_a_database_stores_what_the_sidecar_counted(programs, tmp_path, protocol):
    """It takes no JSON, so that goes through the collector."""
    database = f"127.0.0.1:{free_port()}"
    collector = f"127.0.0.1:{free_port()}"
    route = f"http://{database}/opentelemetry"
    is_direct = protocol == "http/protobuf"
    sidecar = serve_five_requests(programs, route if is_direct else f"http://{collector}", protocol)
    places = (f"-httpListenAddr={database}", f"-storageDataPath={tmp_path / 'data'}")
    options = ("-opentelemetry.usePrometheusNaming", "-search.latencyOffset=0s")
    programs.start(os.environ["VICTORIA_METRICS"], *places, *options)
    if not is_direct:
        onward = ("--otlp-exporter-endpoint", route, "--otlp-exporter-protocol", "http")
        start_rotel(programs, collector, *onward)

    def stored(query):
        reply = http.get(f"http://{database}/api/v1/query", params={"query": query, "nocache": 1})
        return reply.json()["data"]["result"]

    def value(query):
        return [float(series["value"][1]) for series in wait_for(lambda: stored(query))]

    duration = "gen_ai_server_request_duration_seconds"
    assert value(f"{duration}_count") == [5]
    assert value(f"{duration}_sum") == [7.5]
    assert value(f'{duration}_bucket{{le="1.28"}}') == [0]
    assert value(f'{duration}_bucket{{le="2.56"}}') == [5]
    assert value("enginewatch_output_tokens_total") == [50]
    assert value('enginewatch_health{state="ok"}') == [1]
    labels = stored(f"{duration}_sum")[0]["metric"]
    assert labels["service_name"] == "chat"
    assert labels["service_instance_id"] == "w1"
    assert labels["gen_ai_provider_name"] == "tgi"
    assert labels["gen_ai_request_model"] == "acme/chat"

    # Every other metric has the name that a scrape would give it.
    scraped = set(re.findall(r"^\w+", sidecar.get("/metrics").text, re.MULTILINE))
    renamed = ("enginewatch_request_duration", "enginewatch_gpu_")
    for name in scraped:
        assert name.startswith(renamed) or value(name), name
