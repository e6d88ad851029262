"""llama-cpp-python's server, for which there is no engine file, against its clients' own count."""

import os
import signal
from collections import Counter

import pytest

from benchmarks.clients import ask
from tests.support.watching import Watched, body, both_kinds

VARIABLE = "LLAMA_CPP_PYTHON"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        VARIABLE not in os.environ,
        reason=f"needs {VARIABLE}: a Python that has conda-forge's llama-cpp-python",
    ),
]


@pytest.fixture
def server(programs, tiny_model):
    program = (os.environ[VARIABLE], "-u", "-m", "llama_cpp.server", "--model", tiny_model)
    options = ("--host", "127.0.0.1", "--n_threads", 1, "--n_threads_batch", 1, "--n_ctx", 256)
    queues = ("--interrupt_requests", "False")
    return Watched(programs, lambda port: [*program, *options, *queues, "--port", port])


def test_successes_failures_and_a_freeze_are_counted(server):
    server.watch("--stall-after", 4, "--slo-error-ratio", 1)
    assert server.sidecar.until_health("ok")["backend"] == "openai"
    outcomes = server.clients(both_kinds(4), rate=5, patience=60, most=10).wait()
    too_long = body(4, prompt="word " * 400)
    # It was not started for embeddings, and raises an exception.
    embedding = ask(f"{server.url}/v1/embeddings", {"input": "a word"}, 60)
    outcomes += Counter([ask(server.route, too_long, 60), embedding])
    assert outcomes == {"finished": 10, "invalid": 1, "failed": 1}
    assert server.agrees_with(outcomes)["phase"] == "ready"

    server.engine.process.send_signal(signal.SIGSTOP)
    outcomes += server.clients(both_kinds(4), rate=2, patience=2, most=6).wait()
    assert outcomes["abandoned"] == 6
    assert "is stopped" in server.sidecar.until_health("stalled")["health"]["reason"]
    server.agrees_with(outcomes)

    server.engine.process.send_signal(signal.SIGCONT)
    server.sidecar.until(lambda status: status["health"]["state"] in ("ok", "degraded"))
    outcomes += server.clients(both_kinds(4), rate=5, patience=60, most=4).wait()
    server.agrees_with(outcomes)

    server.engine.kill()
    server.sidecar.until_health("unreachable")
