"""How far the sidecar's recent mean latencies are from those that a client measures.

Run `python -m benchmarks.recent_means --help` to measure an engine that you have started.
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.supervisor.parent import without_our_variables
from benchmarks.programs import ENGINEWATCH, Program, llama_server, wait_for
from benchmarks.random_model import write_random_model

_SLOTS = 4
# Prompt tokens, output tokens, and clients for each slot. None is one client.
_CLOSED_LOOPS = (
    (20, 20, None),
    (200, 60, None),
    (1500, 60, None),
    (500, 10, 1),
    (200, 60, 1),
    (500, 10, 2),
    (200, 60, 2),
)
# Poisson arrivals come at these shares of the rate with one client for each slot.
_LOADS = (0.3, 0.7)
_SECONDS = 60.0
# Long enough for a scrape and the end of an interval.
_PAUSE = 10.0


def _bench(url: str, prompt: int, reply: int, requests: int, *load: object) -> Any:
    lengths = ("--input-tokens", prompt, "--output-tokens", reply)
    options = ("--engine-url", url, *lengths, *load, "--requests", requests, "--warmup", 0)
    command = [ENGINEWATCH, "bench", *map(str, options), "--json", "--log-level", "warning"]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=without_our_variables(), check=True)
    return json.loads(done.stdout)["runs"][0]


def _compare(url: str, log: Path, prompt: int, reply: int, requests: int, *load: object) -> str:
    """A new sidecar's window holds this run and nothing else."""
    with tempfile.TemporaryDirectory() as state:
        sidecar = Program(
            "run", "--log", log, "--engine-url", url, "--state-dir", state, "--calibrate", "never"
        )
        try:
            wait_for(lambda: (now := sidecar.get("/status")) and now.json()["recent"])
            client = _bench(url, prompt, reply, requests, *load)
            time.sleep(_PAUSE)
            ours = wait_for(lambda: sidecar.get("/status")).json()["recent"]["latency"]
        finally:
            sidecar.kill()
    return ", ".join(
        f"{name} {ours[name]['mean'] / theirs - 1:+.1%} of {1000 * theirs:.1f} ms"
        for name in ("ttft", "tpot", "e2e")
        if ours[name] and (theirs := client[name]["mean"])
    )


def _rows(url: str, log: Path, slots: int, seconds: float) -> Iterator[tuple[str, str]]:
    for prompt, reply, per_slot in _CLOSED_LOOPS:
        clients = per_slot * slots if per_slot else 1
        load = ("--concurrency", clients)
        rate = _bench(url, prompt, reply, 4 * clients, *load)["requests_per_second"]
        figures = _compare(url, log, prompt, reply, math.ceil(rate * seconds), *load)
        yield f"{prompt}/{reply} tokens, concurrency {clients}", figures
        for share in _LOADS if per_slot == 1 else ():
            requests = math.ceil(share * rate * seconds)
            figures = _compare(url, log, prompt, reply, requests, "--rate", share * rate)
            yield f"{prompt}/{reply} tokens, random arrivals at {share:.0%} load", figures


def measure(folder: Path, seconds: float = _SECONDS) -> Iterator[tuple[str, str]]:
    model, log = folder / "means.gguf", folder / "means.log"
    write_random_model(model, width=256, layers=4)
    with llama_server(model, log, _SLOTS, cache=8192) as url:
        yield from _rows(url, log, _SLOTS, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="Of each run, up to 270.")
    parser.add_argument(
        "--running",
        nargs=3,
        metavar=("URL", "LOG", "SLOTS"),
        help="Measure this idle engine in place of a llama-server.",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.running:
            url, log, slots = options.running
            rows = _rows(url, Path(log), int(slots), options.seconds)
        else:
            rows = measure(Path(folder), options.seconds)
        for name, figure in rows:
            print(f"{name:55} {figure}", flush=True)


if __name__ == "__main__":
    main()
