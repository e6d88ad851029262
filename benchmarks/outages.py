"""What a sidecar with default flags says while a real engine hangs or is overloaded.

Run `python -m benchmarks.outages --help` to measure an engine that you have started.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

from benchmarks.clients import Clients, ask
from benchmarks.programs import Program, llama_server, wait_for
from benchmarks.random_model import write_random_model

_PATIENCE = 15.0
_OVERLOAD, _OVERLOAD_SECONDS = 4, 90
_FROZEN_REQUESTS = 100
_FAILING_REQUESTS = 20
# Long enough for the metrics to settle a stream, and for an interval to end.
_PAUSE = 20.0
_OUTCOMES = ("finished", "failed", "abandoned", "cancelled", "invalid")


class Engine(NamedTuple):
    url: str
    log: Path
    model: str
    # The process to freeze: the one that computes.
    pid: int

    @property
    def route(self) -> str:
        return f"{self.url}/v1/completions"

    def body(self, tokens: int, *, stream: bool) -> dict[str, Any]:
        asked = {"model": self.model, "prompt": "Once upon a time there was", "stream": stream}
        return asked | {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}


@contextlib.contextmanager
def _sidecar(engine: Engine) -> Iterator[Program]:
    with tempfile.TemporaryDirectory() as state:
        sources = ("--log", engine.log, "--engine-url", engine.url)
        sidecar = Program("run", *sources, "--state-dir", state, "--calibrate", "never")
        try:
            wait_for(lambda: _status(sidecar)["recent"])
            yield sidecar
        finally:
            sidecar.kill()


def _status(sidecar: Program) -> Any:
    return wait_for(lambda: sidecar.get("/status")).json()


def _states_during(sidecar: Program, clients: Clients, seconds: float) -> str:
    """Each state, with the time after the first request at which it first showed."""
    seen: dict[str, float] = {}
    while (elapsed := time.monotonic() - clients.began) < seconds:
        seen.setdefault(_status(sidecar)["health"]["state"], elapsed)
        time.sleep(0.25)
    return ", ".join(f"{state} at {elapsed:.0f} s" for state, elapsed in seen.items())


def _compare(sidecar: Program, before: Any, theirs: Counter[str]) -> str:
    time.sleep(_PAUSE)
    status = _status(sidecar)
    ours = {name: status["requests"][name] - before[name] for name in ("arrivals", *_OUTCOMES)}
    ours["finished"] -= (canaries := status["requests"]["calibration"])
    theirs["arrivals"] = theirs.total()
    counts = (
        f"{name} {count} of {theirs[name]}" for name, count in ours.items() if count or theirs[name]
    )
    return f"{', '.join(counts)}; {canaries} canaries served; then {status['health']['state']}"


def _frozen(engine: Engine) -> str:
    bodies = [engine.body(8, stream=stream) for stream in (True, False)]
    with _sidecar(engine) as sidecar:
        before, process = _status(sidecar)["requests"], psutil.Process(engine.pid)
        process.suspend()
        try:
            clients = Clients(engine.route, bodies, 1.0, _PATIENCE, _FROZEN_REQUESTS)
            states = _states_during(sidecar, clients, _FROZEN_REQUESTS)
            theirs = clients.wait()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):  # Ollama replaces a frozen runner
                process.resume()
        return f"{states}; {_compare(sidecar, before, theirs)}"


def _overloaded(engine: Engine, slots: int, tokens: int) -> str:
    bodies = [engine.body(tokens, stream=stream) for stream in (True, False)]
    burst = Clients(engine.route, bodies, 1000, 300, 2 * slots)
    capacity = burst.wait().total() / (time.monotonic() - burst.began)
    with _sidecar(engine) as sidecar:
        before, rate = _status(sidecar)["requests"], _OVERLOAD * capacity
        clients = Clients(engine.route, bodies, rate, _PATIENCE, round(rate * _OVERLOAD_SECONDS))
        states = _states_during(sidecar, clients, _OVERLOAD_SECONDS - 1)
        minute = _status(sidecar)["last_minute"]
        theirs = clients.wait()
        share = (theirs["abandoned"] + theirs["failed"]) / (theirs.total() - theirs["cancelled"])
        totals = _compare(sidecar, before, theirs)
        return (
            f"{states}; arrivals {minute['arrivals_per_second']:.2f} of {rate:.2f} a second; "
            f"failed share {_status(sidecar)['recent']['error_ratio']:.0%} of {share:.0%}; {totals}"
        )


def _failing(engine: Engine) -> str:
    """One choice fits llama-server's shared cache, but the two of a request do not."""
    body = engine.body(200, stream=False) | {"n": 2}
    with _sidecar(engine) as sidecar:
        before = _status(sidecar)["requests"]
        clients = Clients(engine.route, [body], 1.0, _PATIENCE, _FAILING_REQUESTS)
        states = _states_during(sidecar, clients, _FAILING_REQUESTS)
        return f"{states}; {_compare(sidecar, before, clients.wait())}"


def _stopped_streams(engine: Engine, tokens: int) -> str:
    with _sidecar(engine) as sidecar:
        before, body = _status(sidecar)["requests"], engine.body(tokens, stream=True)
        theirs = Counter(ask(engine.route, body, 60, presses_stop=n % 4 > 0) for n in range(20))
        return _compare(sidecar, before, theirs)


def _rows(engine: Engine, slots: int, tokens: int) -> Iterator[tuple[str, str]]:
    yield "clients that press stop", _stopped_streams(engine, tokens)
    yield "frozen while idle, then one request a second", _frozen(engine)
    yield f"{_OVERLOAD} times the capacity", _overloaded(engine, slots, tokens)


def measure(folder: Path) -> Iterator[tuple[str, str]]:
    model, log = folder / "outages.gguf", folder / "outages.log"
    write_random_model(model, width=512, layers=6)
    with llama_server(model, log, 2, cache=4096) as url:
        (server,) = (each for each in psutil.Process().children() if str(model) in each.cmdline())
        yield from _rows(Engine(url, log, "any", server.pid), 2, 300)
    model, log = folder / "failing.gguf", folder / "failing.log"
    write_random_model(model)
    with (
        mock.patch.dict(os.environ, LLAMA_ARG_KV_UNIFIED="1"),
        llama_server(model, log, 2, cache=256) as url,
    ):
        yield "every request fails, at one a second", _failing(Engine(url, log, "any", 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "log", "model"):
        parser.add_argument(name)
    parser.add_argument("pid", type=int, help="The process to freeze.")
    parser.add_argument("--slots", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=300, help="The length of a reply.")
    given = parser.parse_args()
    engine = Engine(given.url, Path(given.log), given.model, given.pid)
    for name, figure in _rows(engine, given.slots, given.tokens):
        print(f"{name:55} {figure}", flush=True)


if __name__ == "__main__":
    main()
