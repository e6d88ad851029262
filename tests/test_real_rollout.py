"""Real llama-servers: one is far slower than the baseline, and one only gets longer prompts."""

import json

import pytest

from benchmarks.random_model import write_random_model
from tests.support.programs import ADMIN_TOKEN, free_port, http, outside_program, wait_for
from tests.support.watching import body

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SHORT = "Once upon a time"
PROMPTS = {"old": SHORT, "slower": SHORT, "equal": " ".join([SHORT] * 3)}


def start_worker(programs, server, name, layers, context):
    program = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
    model, log = programs.folder / f"{layers}-layers.gguf", programs.folder / f"{name}.log"
    if not model.exists():
        write_random_model(model, width=256, layers=layers)
    flags = ["--host", "127.0.0.1", "--offline", "-t", 1, "-c", context, "-np", 1, "-a", "tiny"]
    url = f"http://127.0.0.1:{(port := free_port())}"
    with log.open("ab") as output:
        programs.start(program, "-m", model, "--port", port, *flags, stdout=output, stderr=output)
    wait_for(lambda: http.get(f"{url}/health").ok)
    programs.sidecar(
        *("--log", log, "--engine-url", url, "--id", name, "--state-dir", programs.folder / name),
        *(
            "--control-url",
            server.url,
            "--interval",
            2,
            "--window",
            120,
        ),
        *("--calibrate", "never"),
    )
    return url


def test_a_slower_engine_is_worse_and_an_equal_one_with_longer_prompts_is_not(programs):
    server = programs.server("--alert-wait", 0.5)
    urls = {
        "old": start_worker(programs, server, "old", layers=4, context=1024),
        "equal": start_worker(programs, server, "equal", layers=4, context=1024),
        "slower": start_worker(programs, server, "slower", layers=16, context=2048),
    }
    for name in urls:
        server.until(name, lambda status: status["recent"])

    def send_and_judge():
        # The engines take turns, so other work on the machine slows them all alike.
        for name, url in urls.items():
            asked = body(12, prompt=PROMPTS[name]) | {"cache_prompt": False}
            assert http.post(f"{url}/v1/completions", json=asked, timeout=120).ok
        verdicts = {
            name: server.get(f"/api/v1/rollout?baseline=old&candidate={name}").json()["verdict"]
            for name in ("equal", "slower")
        }
        assert verdicts["equal"] != "worse"
        return (
            verdicts["slower"] == "worse" and "worse_rollout" in server.get("/api/v1/alerts").text
        )

    def explain():
        return server.get("/api/v1/rollout?baseline=old&candidate=slower").text

    wait_for(send_and_judge, 600, explain)
    selectors = ("--baseline", "old", "--candidate", "slower")
    token = {"ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN}

    # A verdict at the very edge of its range may turn back once, until more traffic has come.
    def run_command():
        send_and_judge()
        done = programs.run("rollout", "--control-url", server.url, *selectors, "--json", env=token)
        return done.returncode == 1 and json.loads(done.stdout)

    rollout = wait_for(run_command, 200, explain)
    assert rollout["verdict"] == "worse"
    (latency,) = (one for one in rollout["measures"] if one["name"] == "latency")
    assert latency["change"] > 0.3
    differences = {one["name"]: one for one in rollout["differences"]}
    assert differences["context tokens"]["candidate"] == "2,048"
    assert "engine" not in differences
