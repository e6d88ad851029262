"""The whole path, beside a real llama-server."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from aiohttp import web

from tests.support.programs import free_port, http, outside_program, wait_for

pytestmark = pytest.mark.slow

# The promise to users, and ten times what it takes.
FAILURE_SHOWS_WITHIN = 3.0


@pytest.fixture(scope="module")
def llama_command(tiny_model):
    program = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
    options = "--host 127.0.0.1 --offline -t 1 -c 2048 -np 2 --metrics".split()
    return lambda port: [program, "-m", tiny_model, "--port", port, *options]


def client_request(url, number):
    """Chat and completions, streamed and not, with a shared prefix. Returns the usage."""
    prompt = f"A shared s3cr3t beginning. CUDA error: out of memory. {'word ' * number}"
    body = {"max_tokens": 1 + number, "stream": number % 3 == 0}
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if number % 2:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": prompt}]
    else:
        path, body["prompt"] = "/v1/completions", prompt
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(url + path, json=body, timeout=60)
    reply.raise_for_status()
    text = reply.text.split("\n\n")[-3].removeprefix("data: ") if body["stream"] else reply.text
    return json.loads(text)["usage"]


@pytest.mark.parametrize("mode", ["command", "log"])
def test_ready_calibrated_counted_and_failed(programs, llama_command, tmp_path, mode):
    port, server = free_port(), programs.server()
    url = f"http://127.0.0.1:{port}"
    arguments = ("--id", "gpu-1", "--control-url", server.url, "--budget", 30)
    defaults = {"ENGINEWATCH_ENGINE_URL": "", "ENGINEWATCH_INTERVAL": ""}
    if mode == "command":
        engine = programs.sidecar(*arguments, "--", *llama_command(port), env=defaults).child(
            "gguf"
        )
    else:
        programs.sidecar(*arguments, "--log", tmp_path / "engine.log", env=defaults)
        with (tmp_path / "engine.log").open("ab") as log:
            engine = programs.start(*llama_command(port), stdout=log, stderr=log).process

    capacity = server.until("gpu-1", lambda status: status["phase"] == "ready")["capacity"]
    props = http.get(f"{url}/props").json()
    slots, context = props["total_slots"], props["default_generation_settings"]["n_ctx"]
    assert (capacity["concurrency"], capacity["context_tokens"]) == (slots, context)
    assert capacity["kv_tokens"] == slots * context

    status = server.until("gpu-1", lambda status: status["calibration"])
    assert status["calibration"]["sustained"]["output_tokens_per_second"] > 0
    assert [run["failed"] for run in status["calibration"]["runs"]] == [0, 0]
    before = status["requests"]
    assert before["calibration"] == before["finished"]

    with ThreadPoolExecutor(3) as pool:
        usages = list(pool.map(lambda number: client_request(url, number), range(30)))
    status = server.until(
        "gpu-1", lambda status: status["requests"]["finished"] >= before["finished"] + 30
    )
    assert (before["arrivals"], before["output_tokens"], before.pop("open")) == (0, 0, 0)
    assert {name: status["requests"][name] - total for name, total in before.items()} == {
        "embeddings": 0,
        "finished": 30,
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "output_tokens": sum(usage["completion_tokens"] for usage in usages),
        "arrivals": 30,
        **dict.fromkeys(("calibration", "failed", "abandoned", "cancelled", "invalid"), 0),
    }
    assert (status["health"]["state"], status["errors"]) == ("ok", {})

    engine.kill()
    status = server.until("gpu-1", lambda status: status["phase"] == "failed", FAILURE_SHOWS_WITHIN)
    assert (status["health"]["state"], status["failure"]["kind"]) == ("failed", "crash")


def test_a_stop_is_no_failure_and_the_next_start_reuses_the_calibration(programs, llama_command):
    results = []
    for start in (1, 2):
        sidecar = programs.sidecar(
            "--", *llama_command(free_port()), env={"ENGINEWATCH_ENGINE_URL": ""}
        )
        status = sidecar.until(
            lambda status, start=start: (
                status["starts"] == start and status["health"]["state"] == "ok"
            )
        )
        assert (status["errors"], sidecar.stop()) == ({}, 0)
        assert "stopped: " in sidecar.stderr
        results.append(
            (status["calibration"]["time"], status["calibration"]["stale"], status["requests"])
        )
    assert results[0] == results[1]


def test_a_port_in_use_is_a_failure_whether_or_not_it_is_logged(programs, llama_command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        sidecar = programs.sidecar("--", *llama_command(taken.getsockname()[1]))
        assert sidecar.process.wait() == 1
    assert "failed: " in sidecar.stderr
    assert "port" in sidecar.stderr


def watched(programs, command, *options):
    options = ("--calibrate", "never", *options)
    sidecar = programs.sidecar(*options, "--", *command, env={"ENGINEWATCH_ENGINE_URL": ""})
    sidecar.until_health("ok")
    return sidecar


def test_the_sidecar_calibrates_an_embedding_server(programs, llama_command):
    command = [*llama_command(free_port()), "--embeddings", "--pooling", "mean"]
    sidecar = programs.sidecar("--budget", 20, "--", *command, env={"ENGINEWATCH_ENGINE_URL": ""})
    status = sidecar.until(lambda status: status["calibration"])
    assert status["calibration"]["sustained"]["embeddings_per_second"] > 0
    assert (status["errors"], status["requests"]["finished"]) == ({}, 0)


def test_embedding_requests_are_counted_apart(programs, llama_command):
    url = f"http://127.0.0.1:{(port := free_port())}/v1/embeddings"
    options = ("--embeddings", "--pooling", "mean", "--alias", "vectors")
    sidecar = watched(programs, [*llama_command(port), *options])
    for _ in range(3):
        assert http.post(url, json={"input": ["one s3cr3t", "two"]}).ok
    assert not http.post(url, json={"input": "word " * 3000}).ok
    status = sidecar.until(lambda status: status["errors"])
    assert (status["requests"]["embeddings"], status["requests"]["finished"]) == (3, 0)
    assert (sum(status["errors"].values()), status["served_model"]) == (1, "vectors")


def test_frozen_in_mid_request_it_is_unhealthy_and_thawed_it_recovers(programs, llama_command):
    port = free_port()
    sidecar = watched(programs, [*llama_command(port), "-c", 32768], "--stall-after", 2)
    body = {"prompt": "a", "max_tokens": 16000, "stream": True}
    with http.post(f"http://127.0.0.1:{port}/v1/completions", json=body, stream=True) as reply:
        next(reply.iter_content(1))
        sidecar.child("gguf").send_signal(signal.SIGSTOP)
        status = sidecar.until(
            lambda status: status["health"]["state"] in ("stalled", "unreachable")
        )
        assert (status["phase"], sidecar.get("/readyz").status_code) == ("ready", 503)
        sidecar.until_health("unreachable")
        sidecar.child("gguf").send_signal(signal.SIGCONT)
        status = sidecar.until_health("ok")
    assert (status["failure"], status["sources"]["load.waiting"]) == (None, "connections")


def test_watching_does_not_keep_it_from_sleeping(programs, llama_command):
    port = free_port()
    sidecar = watched(programs, [*llama_command(port), "--sleep-idle-seconds", 1])
    for served in (1, 2):
        wait_for(lambda: http.get(f"http://127.0.0.1:{port}/props").json()["is_sleeping"])
        client_request(f"http://127.0.0.1:{port}", 2)
        status = sidecar.until(lambda status, n=served: status["requests"]["finished"] == n)
    assert (status["starts"], status["health"]["state"]) == (1, "ok")


def test_watching_does_not_reset_its_gauges(programs, llama_command):
    url = f"http://127.0.0.1:{(port := free_port())}"
    env = {"ENGINEWATCH_ENGINE_URL": ""}
    sidecar = programs.sidecar(
        "--calibrate", "never", "--window", 15, "--", *llama_command(port), env=env
    )
    sidecar.until(lambda status: status["recent"])
    client_request(url, 8)
    seconds = sidecar.status()["recent"]["seconds"]
    sidecar.until(lambda status: status["recent"]["seconds"] > seconds + 1)
    assert "predicted_tokens_seconds 0\n" not in http.get(f"{url}/metrics").text


@pytest.mark.parametrize("options", [(), ("--api", "chat", "--turns", 2), ("--no-stream",)])
def test_bench_sends_the_lengths_asked_for(programs, llama_command, options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    programs.start(*llama_command(port))
    wait_for(lambda: http.get(f"{url}/health").ok)
    lengths = ("--input-tokens", 200, "--output-tokens", 20, "--requests", 8)
    done = programs.run(
        "bench", "--engine-url", url, "--json", "--concurrency", 2, *lengths, *options
    )
    (run,) = json.loads(done.stdout)["runs"]
    assert (run["succeeded"], run["output_tokens"]["sum"]) == (8, 160)
    assert run["prompt_tokens"]["min"] == pytest.approx(200, abs=5)
    assert (run["prompt_tokens"]["max"] > 400) == ("--turns" in options)
    assert run["engine_timings"]["prefill"]["count"] == 8


def test_the_join_line_works_and_a_kill_gives_one_alert_that_a_restart_clears(
    programs, servers, llama_command
):
    notices = []

    async def receive(request):
        notices.append(await request.json())
        return web.Response()

    server = programs.server("--webhook", servers.scripted(receive), "--alert-wait", 0.5, env={})
    variable, _, _, *options = server.says("Add a worker with: (.*)")[1].split()
    environment = {
        "ENGINEWATCH_ENGINE_URL": "",
        "ENGINEWATCH_CALIBRATE": "never",
        "ENGINEWATCH_TOKEN": "",
        **dict([variable.split("=")]),
    }
    sidecar, port = programs.sidecar(*options, env=environment, cwd=programs.folder), free_port()

    def start_engine():
        with (programs.folder / "ENGINE.log").open("ab") as log:
            return programs.start(*llama_command(port), stdout=log, stderr=log)

    engine = start_engine()
    sidecar.until(lambda status: status["health"]["state"] == "ok")
    engine.kill()
    wait_for(lambda: notices)
    start_engine()
    wait_for(lambda: len(notices) > 1)
    assert [(each["status"], each["groups"][0]["kind"]) for each in notices] == [
        ("firing", "crash"),
        ("resolved", "crash"),
    ]


def test_a_router_is_ok_and_its_probes_load_no_model(programs, llama_command, tiny_model, tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "heron.gguf").symlink_to(tiny_model)
    program, _, _, *options = llama_command(port := free_port())
    with (log := tmp_path / "engine.log").open("ab") as output:
        command = (program, "--models-dir", models, *options)
        programs.start(*command, env={"HOME": str(tmp_path)}, stdout=output, stderr=output)
    sidecar = programs.sidecar("--log", log, env={"ENGINEWATCH_ENGINE_URL": ""})
    sidecar.until(
        lambda status: status["health"]["state"] == "ok" and status["load"]["waiting"] == 0
    )
    assert "spawning server instance" not in log.read_text()
    body = {"model": "heron", "prompt": "s3cr3t", "max_tokens": 3}
    http.post(f"http://127.0.0.1:{port}/v1/completions", json=body).raise_for_status()
    scrapes = log.read_text().count("proxying request")
    wait_for(lambda: log.read_text().count("proxying request") > scrapes + 1)
    sidecar.until(lambda status: status["requests"]["finished"] == 1)
    sidecar.until(
        lambda status: status["health"]["state"] == "ok" and status["load"]["waiting"] == 0
    )
    assert sidecar.get("/readyz").ok
