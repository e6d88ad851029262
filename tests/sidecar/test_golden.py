"""A real sidecar's whole /metrics page and `status` screen, compared with the files in golden/.

After a change that is meant, rewrite the files and read the difference:

    UPDATE_GOLDEN=1 .venv/bin/pytest tests/sidecar/test_golden.py
"""

import os
import re
from pathlib import Path

import pytest
from aiohttp import web

from agent import __version__
from tests.support.engines import serving
from tests.support.logs import CORPUS, append, golden_lines

GOLDEN = Path(__file__).with_name("golden")
# With this window, the first figures of recent traffic come after the test has ended.
OPTIONS = ("--id", "gpu-1", "--calibrate", "never", "--window", 3600)
# Not every machine has a GPU, and the use of the CPU is known only from a second sample on.
OF_THE_MACHINE = r"(?m)^(# \w+ )?enginewatch_(gpu_|engine_cpu_cores).*\n"
GPUS_ROW = r"(?m)^GPUs .*\n( .*\n)*"


def assert_is_golden(name, text):
    path = GOLDEN / name
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


def masked_scrape(sidecar):
    page = re.sub(OF_THE_MACHINE, "", sidecar.get("/metrics").text)
    page = page.replace(f'agent_version="{__version__}"', 'agent_version="MASKED"')
    return re.sub(r"(?m)^(enginewatch_engine_memory_bytes) \S+$", r"\1 MASKED", page)


def status_screen(programs, sidecar):
    done = programs.run("status", "--agent-url", sidecar.url)
    screen = "".join(f"{line.rstrip()}\n" for line in done.stdout.splitlines())
    return re.sub(GPUS_ROW, "", screen)


@pytest.mark.parametrize("log", ["llamacpp/healthy", "tgi/v3.3-json-healthy", "vllm/oom-at-load"])
def test_a_sidecar_that_reads_a_log_of_the_corpus(programs, log):
    source = ("--log", CORPUS / f"{log}.log", "--engine-url", "none")
    sidecar = programs.sidecar(*source, *OPTIONS)
    line_count = len(golden_lines(log))
    sidecar.until(
        lambda status: status["lines"]["read"] == line_count and not status["catching_up"]
    )
    name = log.replace("/", "-")
    assert_is_golden(f"{name}.metrics.txt", masked_scrape(sidecar))
    assert_is_golden(f"{name}.status.txt", status_screen(programs, sidecar))


async def answer_as_vllm(request):
    match request.path:
        case "/metrics":
            return web.Response(text=(CORPUS / "vllm/healthy.metrics.txt").read_text())
        case "/v1/models":
            return web.json_response({"data": [{"id": "tiny", "owned_by": "vllm"}]})
        case "/health":
            return web.Response()
    return web.Response(status=404)


def test_a_sidecar_whose_latencies_come_from_a_captured_metrics_page(programs, servers, tmp_path):
    log = tmp_path / "engine.log"
    append(log, serving("vllm"))
    source = ("--log", log, "--engine-url", servers.scripted(answer_as_vllm))
    sidecar = programs.sidecar(*source, *OPTIONS, "--canary", 0)
    sidecar.until(lambda status: status["health"]["state"] == "ok" and status["latency"]["e2e"])
    sidecar.until(lambda status: status["process"] and status["requests"]["open"] == 0)
    assert_is_golden("vllm-scraped.metrics.txt", masked_scrape(sidecar))
    assert_is_golden("vllm-scraped.status.txt", status_screen(programs, sidecar))
