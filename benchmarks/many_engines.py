"""The memory of one `run --all` that watches eight real llama-servers under traffic."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import requests

from agent.host.discovery.scan import ROOT_VARIABLE
from benchmarks.programs import Program, llama_server, wait_for
from benchmarks.random_model import write_random_model

_ENGINES, _ROUNDS = 8, 40


def _ask(url: str) -> bool:
    with requests.Session() as session, contextlib.suppress(requests.RequestException):
        session.trust_env = False
        body = {"prompt": "hello", "max_tokens": 4}
        return session.post(f"{url}/v1/completions", json=body, timeout=30).ok
    return False


def _watching(folder: Path, model: Path, count: int) -> str:
    with contextlib.ExitStack() as stack:
        logs = [folder / f"many-{count}-{n}.log" for n in range(count)]
        urls = [stack.enter_context(llama_server(model, log, slots=1, cache=256)) for log in logs]
        server = Program("server", "--db", folder / f"many-{count}.db")
        stack.callback(server.kill)
        sidecar = Program(
            *("run", "--all", "--state-dir", folder / f"many-{count}", "--control-url", server.url),
            env={ROOT_VARIABLE: str(os.getpid())},
        )
        stack.callback(sidecar.kill)
        for _ in range(_ROUNDS):
            time.sleep(1)
            for url in urls:
                _ask(url)

        def has_counted() -> bool:
            reply = server.get("/api/v1/workers")
            workers = reply.json()["workers"] if reply else []
            counts = [worker["status"]["requests"]["finished"] for worker in workers]
            return counts == [_ROUNDS] * count

        wait_for(has_counted, every=0.5)
        children = psutil.Process(sidecar.process.pid).children(recursive=True)
        more = sum(child.memory_info().rss for child in children) / 2**20
        return f"{sidecar.peak_mebibytes + more:.1f} MiB at peak"


def measure(folder: Path) -> Iterator[tuple[str, str]]:
    write_random_model(model := folder / "many.gguf", width=128, layers=2)
    yield "run --all, one llama-server", _watching(folder, model, 1)
    yield f"run --all, {_ENGINES} llama-servers", _watching(folder, model, _ENGINES)
