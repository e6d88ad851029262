"""A real sidecar and a real control server, on loopback, in a scratch folder."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import requests

from agent.supervisor.parent import without_our_variables

ENGINEWATCH = str(Path(sys.executable).with_name("enginewatch"))
TOKENS = {"ENGINEWATCH_TOKEN": "benchmark-report", "ENGINEWATCH_ADMIN_TOKEN": "benchmark-admin"}
_PATIENCE = 180.0
_Value = TypeVar("_Value")


def wait_for(condition: Callable[[], _Value | None], every: float = 0.02) -> _Value:
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {_PATIENCE} s")
        time.sleep(every)
    return value


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def is_healthy(url: str) -> bool:
    with requests.Session() as session, contextlib.suppress(requests.RequestException):
        session.trust_env = False
        return session.get(f"{url}/health", timeout=5).ok
    return False


@contextlib.contextmanager
def llama_server(
    model: Path, log: Path, slots: int, cache: int, address: str | None = None
) -> Iterator[str]:
    """A real llama-server on one thread. It gives the server's URL."""
    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if program is None:
        raise SystemExit("This benchmark needs llama-server on PATH or in LLAMA_SERVER.")
    host, port = (address := address or free_address()).split(":")
    options = f"--host {host} --port {port} --offline -t 1 -c {cache} -np {slots} --metrics"
    with log.open("ab") as output:
        server = subprocess.Popen([program, "-m", model, *options.split()], stderr=output)
    try:
        wait_for(lambda: is_healthy(f"http://{address}"))
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


class Program:
    def __init__(
        self,
        *arguments: object,
        command: Sequence[str] = (ENGINEWATCH,),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._env = {**without_our_variables(), **TOKENS, **(env or {})}
        address = free_address()
        self.url = f"http://{address}"
        self._command = [*command, *map(str, arguments), "--listen", address]
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.headers["Authorization"] = f"Bearer {TOKENS['ENGINEWATCH_ADMIN_TOKEN']}"
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._env, stderr=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def get(self, path: str) -> requests.Response | None:
        """None while it is down."""
        try:
            reply = self._session.get(self.url + path, timeout=10)
        except requests.RequestException:
            return None
        return reply if reply.ok else None

    @property
    def cpu_seconds(self) -> float:
        """Of all its threads, from the scheduler: the usual counters move in steps of 10 ms."""
        clock = (~self.process.pid << 3) | 2  # Linux's id for another process's CPU clock
        return time.clock_gettime(clock)

    @property
    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Worker:
    """One log, its sidecar and their server."""

    def __init__(self, folder: Path, log: Path, *options: object) -> None:
        self.log = log
        self.server = Program("server", "--db", folder / "server.db")
        wait_for(lambda: self.server.get("/healthz"))
        self.sidecar = Program(
            *("run", "--log", log, "--id", "worker", "--state-dir", folder / "state"),
            *("--control-url", self.server.url, "--engine-url", "none", "--calibrate", "never"),
            *options,
        )

    def append(self, *lines: str) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.writelines(f"{line}\n" for line in lines)

    def status(self) -> Any:
        """As the server has it."""
        reply = self.server.get("/api/v1/workers/worker")
        return reply.json()["status"] if reply else None

    def until(self, condition: Callable[[Any], object], every: float = 0.02) -> Any:
        return wait_for(lambda: (now := self.status()) and condition(now) and now, every)


@contextlib.contextmanager
def running_worker(folder: Path, log: Path, *options: object) -> Iterator[Worker]:
    worker = Worker(folder, log, *options)
    try:
        yield worker
    finally:
        worker.sidecar.kill()
        worker.server.kill()
