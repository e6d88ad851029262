"""Hangs and overload of a real llama-server and a real Ollama, against their clients' own count."""

import hashlib
import secrets
import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from benchmarks.clients import ask
from benchmarks.random_model import write_random_model
from tests.support.programs import http, outside_program
from tests.support.watching import Watched, body, both_kinds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "slow.gguf"
    write_random_model(path, width=512, layers=6)
    return path


def llama_server(programs, model, *flags):
    program = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
    options = ("--host", "127.0.0.1", "--offline", "-t", 1, "-c", 4096, "-np", 1, *flags)
    return Watched(programs, lambda port: [program, "-m", model, "--port", port, *options])


def ollama(programs, model):
    program = outside_program("ollama", "OLLAMA", "install conda-forge's ollama")
    settings = {"HOME": str(programs.folder), "OLLAMA_NO_CLOUD": "1"}
    server = Watched(
        programs,
        lambda _: [program, "serve"],
        lambda port: settings | {"OLLAMA_HOST": f"127.0.0.1:{port}"},
    )
    digest = f"sha256:{hashlib.sha256(model.read_bytes()).hexdigest()}"
    http.post(f"{server.url}/api/blobs/{digest}", data=model.read_bytes()).raise_for_status()
    recipe = {"files": {"tiny.gguf": digest}, "parameters": {"num_thread": 1}, "stream": False}
    http.post(f"{server.url}/api/create", json={"model": "tiny", **recipe}).raise_for_status()
    assert ask(server.route, body(2), 60) == "finished"
    return server


@pytest.mark.parametrize("start", [llama_server, ollama])
def test_a_frozen_engine_with_clients_is_stalled_until_it_is_thawed(programs, tiny_model, start):
    server = start(programs, tiny_model).watch("--stall-after", 4)
    frozen = server.engine.child("runner --") if start is ollama else server.engine.process
    frozen.send_signal(signal.SIGSTOP)
    outcomes = server.clients(both_kinds(4), rate=2, patience=2, most=12).wait()
    assert outcomes == {"abandoned": 12}
    status = server.sidecar.until(lambda status: status["hang"])
    assert status["hang"]["suspects"] == [frozen.pid]
    assert f"kill -CONT {frozen.pid}" in status["health_hint"]
    assert "is stopped" in server.sidecar.until_health("stalled")["health"]["reason"]
    server.agrees_with(outcomes)

    frozen.send_signal(signal.SIGCONT)
    server.sidecar.until(lambda status: status["health"]["state"] in ("ok", "degraded"))
    server.agrees_with(outcomes)


@pytest.mark.parametrize("start", [llama_server, ollama])
def test_overload_with_timeouts_is_degraded_and_counted(programs, slow_model, start):
    server = start(programs, slow_model)
    began = time.monotonic()
    server.clients(both_kinds(100), rate=100, patience=60, most=2).wait()
    service = (time.monotonic() - began) / 2
    server.watch()
    clients = server.clients(both_kinds(100), 4 / service, patience=max(2, 3 * service), most=3000)
    server.sidecar.until_health("degraded")
    theirs = clients.stop()
    status = server.sidecar.until(
        lambda status: (
            server.counts(status)["arrivals"] == pytest.approx(theirs.total(), rel=0.03)
            and status["recent"]["abandoned"] == pytest.approx(theirs["abandoned"], rel=0.1)
        )
    )
    failed = theirs["abandoned"] / (theirs["abandoned"] + theirs["finished"])
    assert status["recent"]["error_ratio"] == pytest.approx(failed, abs=0.1)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("start", [llama_server, ollama])
def test_a_long_prompt_and_a_long_reply_that_is_not_streamed_are_no_stall(
    programs, slow_model, start
):
    server = start(programs, slow_model).watch("--stall-after", 2)
    server.sidecar.until_health("ok")
    outcomes = Counter()
    # The request grows until it is long enough on this machine, under its present load.
    for size in (1, 2, 4, 6):
        long_request = body(100 * size, prompt=secrets.token_hex(240 * size))
        client = server.clients([long_request], rate=1, patience=240, most=1)
        states = server.states_until(lambda client=client: client.outcomes, patience=240)
        assert states <= {"ok", "saturated"}, server.sidecar.stderr
        outcomes += client.outcomes
        if time.monotonic() - client.began > 4:
            break
    assert time.monotonic() - client.began > 3, "the request was too short to tell"
    server.agrees_with(outcomes)


def test_the_wait_for_a_slot_is_timed_on_kept_connections_without_metrics(programs, slow_model):
    server = llama_server(programs, slow_model).watch()

    def client(_):
        with requests.Session() as session:
            session.trust_env = False
            return [session.post(server.route, json=body(60)).elapsed for _ in range(6)]

    with ThreadPoolExecutor(3) as pool:
        times = [each.total_seconds() for some in pool.map(client, range(3)) for each in some]
    status = server.sidecar.until(
        lambda status: (status["recent"]["latency"]["e2e"] or {}).get("count") == len(times)
    )
    e2e = status["recent"]["latency"]["e2e"]
    assert e2e["mean"] == pytest.approx(statistics.mean(times), rel=0.1)


def test_embeddings_are_traffic_and_an_input_beyond_the_batch_is_one_failure(programs, tiny_model):
    flags = ("--embeddings", "--pooling", "mean", "-b", 64, "-ub", 64, "-np", 2)
    server = llama_server(programs, tiny_model, *flags).watch()
    inputs = ["a few words", ["one input", "and another"], ["word " * 99, "word " * 99]]
    replies = [http.post(f"{server.url}/v1/embeddings", json={"input": each}) for each in inputs]
    assert [reply.status_code for reply in replies] == [200, 200, 500]
    status = server.sidecar.until(
        lambda status: (
            status["recent"]["failed"]
            and status["recent"]["latency"]["e2e"]
            and not status["requests"]["open"]
        )
    )
    requests_, recent = status["requests"], status["recent"]
    assert (requests_["arrivals"], requests_["embeddings"], requests_["failed"]) == (3, 2, 1)
    assert requests_["prompt_tokens"] == sum(
        x.json()["usage"]["prompt_tokens"] for x in replies[:2]
    )
    assert (recent["finished"], recent["error_ratio"]) == (2, pytest.approx(1 / 3, abs=0.001))
    assert "--ubatch-size" in status["advice"][0]
