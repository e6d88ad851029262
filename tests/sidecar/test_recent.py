"""Recent figures, limits and the canary in a running sidecar."""

import asyncio

import pytest
from aiohttp import web

from agent.engines.command_line import performance_flags
from tests.support.engines import serving
from tests.support.logs import append, tgi_record, tgi_start, tgi_success
from tests.support.programs import ENGINEWATCH, wait_for
from tests.support.servers import ask

pytestmark = pytest.mark.slow


def test_history_is_not_recent_and_a_missed_limit_reaches_the_server(programs, tmp_path):
    append(log := tmp_path / "engine.log", [*tgi_start(), *[tgi_success()] * 50])
    server = programs.server()
    options = ("--window", 15, "--slo-e2e", 1, "--id", "a", "--control-url", server.url)
    sidecar = programs.sidecar("--log", log, *options)
    recent = sidecar.until(lambda status: status["recent"])["recent"]
    assert (recent["finished"], recent["latency"]["e2e"], recent["error_ratio"]) == (0, None, None)
    append(log, [tgi_success()] * 20)
    status = server.until("a", lambda status: status["health"]["state"] == "degraded")
    assert "end-to-end p95 was 1.49 s" in status["health"]["reason"]
    assert (status["recent"]["latency"]["e2e"]["count"], status["latency"]["e2e"]["count"]) == (
        20,
        70,
    )
    assert sidecar.get("/readyz").ok
    shown = programs.run("status", "--agent-url", sidecar.url).stdout
    assert shown.index("Last ") < shown.index("All time")


def test_status_watch_does_not_leave_an_old_verdict_standing(programs, tmp_path):
    append(log := tmp_path / "engine.log", tgi_start())
    sidecar = programs.sidecar("--log", log)
    sidecar.until_health("ok")
    watching = programs.start(ENGINEWATCH, "status", "--watch", "--agent-url", sidecar.url)
    wait_for(lambda: "ok: no fault is seen" in watching.stdout)
    sidecar.stop()
    wait_for(lambda: "No sidecar answers" in watching.stdout)
    assert watching.process.poll() is None


def test_a_worker_that_fails_every_request_says_so(programs, tmp_path):
    append(log := tmp_path / "engine.log", tgi_start())
    sidecar = programs.sidecar("--log", log, "--window", 15)
    sidecar.until_health("ok")

    def fail_some(status):
        append(log, [tgi_record("Model is overloaded", "ERROR")])
        return (
            status["fails_most_requests"]
            and status["findings"]
            and status["health"]["state"] == "degraded"
        )

    status = sidecar.until(fail_some)
    assert (status["recent"]["error_ratio"], status["findings"][0]["id"]) == (1, "requests_failing")
    assert 'enginewatch_finding{id="requests_failing"} 1.0' in sidecar.get("/metrics").text


@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
def test_calibration_is_not_recent(programs, servers, backend):
    engine = servers.simulated(backend)
    options = ("--window", 15, "--max-concurrency", 1, "--output-tokens", 2, "--budget", 20)
    sidecar = programs.sidecar(
        "--log", engine.log_path, *options, env={"ENGINEWATCH_ENGINE_URL": ""}
    )
    sidecar.until(lambda status: status["calibration"] and status["health"]["state"] == "ok")
    for _ in range(5):
        ask(engine, tokens=3)
    recent = sidecar.until(
        lambda s: s["recent"] and (s["recent"]["latency"]["e2e"] or {}).get("count", 0) >= 5
    )["recent"]
    assert (recent["finished"], recent["latency"]["e2e"]["count"]) == (5, 5)


class WedgedVllm:
    """Its health route and its metrics say that all is well."""

    def __init__(self, programs, servers):
        self.is_wedged, self.awake, self.canaries = False, 1, []
        append(log := programs.folder / "engine.log", serving("vllm"))
        options = ("--engine-url", servers.scripted(self._answer), "--calibrate", "never")
        self.sidecar = programs.sidecar("--log", log, *options, "--canary", 0.3, "--stall-after", 1)

    async def _answer(self, request):
        if request.method == "POST":
            self.canaries.append(await request.json())
            while self.is_wedged:
                await asyncio.sleep(0.05)
        if request.path == "/metrics":
            state = f'vllm:engine_sleep_state{{sleep_state="awake"}} {self.awake}'
            return web.Response(text=f"vllm:num_requests_running 0\n{state}\n")
        return web.json_response({"data": [{"id": "m", "owned_by": "vllm"}]})


def test_the_canary_finds_a_hang_with_nothing_running_and_lets_an_engine_sleep(programs, servers):
    engine = WedgedVllm(programs, servers)
    engine.sidecar.until(lambda status: status["requests"]["calibration"] >= 1)
    assert (engine.canaries[0]["max_tokens"], engine.canaries[0]["model"]) == (1, "m")
    engine.is_wedged = True
    assert "one-token request" in engine.sidecar.until_health("stalled")["health"]["reason"]
    engine.is_wedged = False
    engine.sidecar.until_health("ok")
    engine.awake = 0
    asleep = engine.sidecar.until_health("asleep")
    sent = len(engine.canaries) + 1  # one may have been on its way
    engine.sidecar.until(lambda status: status["recent"] != asleep["recent"] and status["recent"])
    assert (len(engine.canaries) <= sent, engine.sidecar.get("/readyz").status_code) == (True, 503)


@pytest.mark.parametrize(
    ("backend", "command", "variables", "flags"),
    [
        (
            "llamacpp",
            "llama-server -m a.gguf -ub 1 -fa off -ctk q8_0 -ngl -1 --api-key s3cr3t --no-mmap",
            {"LLAMA_ARG_UBATCH": "8", "LLAMA_ARG_THREADS": "4", "LLAMA_API_KEY": "s3cr3t"},
            {"--ubatch-size": "1", "--flash-attn": "off", "--cache-type-k": "q8_0", "--n-gpu-layers": "-1", "--no-mmap": True, "--threads": "4"},
        ),
        ("llamacpp", "llama-server -fa --port 1", {}, {"--flash-attn": True}),
        # Another container's or another host's command line cannot be read.
        ("llamacpp", "", {}, {}),
        ("vllm", "vllm serve m --max_num_seqs=8 --enforce-eager m --dtype /s3cr3t", {}, {"--max-num-seqs": "8", "--enforce-eager": True, "--dtype": "set"}),
        ("ollama", "ollama serve", {"OLLAMA_NUM_PARALLEL": "2", "HF_TOKEN": "s3cr3t"}, {"OLLAMA_NUM_PARALLEL": "2"}),
    ],
)  # fmt: skip
def test_flags_are_read_by_an_allow_list(backend, command, variables, flags):
    assert performance_flags(backend, command.split(), variables) == flags
