import os
import sys

import pytest

from agent.host.discovery.scan import ROOT_VARIABLE

# A simulated engine: it has an engine's command line and sockets, and serves nothing.
SIMULATED = """
import os, socket, sys, time
held = [
    socket.create_server((host, int(port)))
    for host, port in (each.split(":") for each in os.environ.get("LISTEN", "").split())
]
if os.fork():
    open(os.environ["READY"], "w").close()
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def only_our_processes(monkeypatch, programs):
    monkeypatch.setenv(ROOT_VARIABLE, str(os.getpid()))
    programs.environment[ROOT_VARIABLE] = str(os.getpid())


@pytest.fixture
def vllm(tmp_path):
    """The beginning of a simulated vLLM's command line."""
    (script := tmp_path / "vllm").write_text(SIMULATED)
    return [sys.executable, "-S", str(script), "serve"]
