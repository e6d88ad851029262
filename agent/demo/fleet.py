"""Runs the demo's workers: a simulated engine and a real sidecar each."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp

from agent.demo import distributed
from agent.demo.engine import SimulatedEngine
from agent.demo.workers import WORKERS, DemoWorker
from agent.engines.catalog import ENGINES
from agent.engines.generation import Ask, user_says

_LOAD_SECONDS = 3.0
_FIRST_RESTART = 2.0
_MAX_RESTART = 30.0
_RESTARTS = 1000
_STALL_AFTER = 3.0
# Long enough for the sidecar to learn what is usual.
_PROMPTS_GROW_AFTER = 50.0
_PROMPT_GROWTH = 16
_REQUESTS_PER_CLIENT = 5000
_CALIBRATION_ENDED = ("sustains", "not calibrated", "abandoned")
# From a worker and its engine's log. The sidecar's messages go to the file.
StartSidecar = Callable[[DemoWorker, Path, Path], subprocess.Popen[bytes]]


async def run_fleet(folder: Path, start_sidecar: StartSidecar) -> None:
    """Runs until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    engines = [SimulatedEngine(worker.profile, folder / f"{worker.name}.log") for worker in WORKERS]
    sidecars, scenarios = [], []
    try:
        for worker, engine in zip(WORKERS, engines, strict=True):
            messages = engine.log_path.with_suffix(".sidecar")
            engine.begin_loading()
            sidecars.append(start_sidecar(worker, engine.log_path, messages))
            scenarios.append(asyncio.create_task(_play_scenario(worker, engine, messages)))
        await stop.wait()
    finally:
        for scenario in scenarios:
            scenario.cancel()
        for sidecar in sidecars:
            sidecar.terminate()
        for sidecar in sidecars:
            await asyncio.to_thread(sidecar.wait)
        for engine in engines:
            await engine.close()


async def _play_scenario(worker: DemoWorker, engine: SimulatedEngine, messages: Path) -> None:
    if worker.scenario == "hangs":
        await _hang(engine.log_path)
        return
    if worker.scenario == "runs out of memory":
        await _crash_loop(engine)
        return
    await asyncio.sleep(_LOAD_SECONDS)
    await engine.serve()
    # Clients wait for calibration, which would give way to them.
    while not any(word in messages.read_text() for word in _CALIBRATION_ENDED):
        await asyncio.sleep(0.5)
    if worker.scenario == "stalls":
        asyncio.get_running_loop().call_later(_STALL_AFTER, engine.moving.clear)
    grows_at = time.monotonic() + _PROMPTS_GROW_AFTER if worker.scenario == "prompts grow" else None
    await asyncio.gather(*(_client(engine, grows_at) for _ in range(1 + worker.profile.slots // 2)))


async def _hang(log: Path) -> None:
    """Run two real processes as the ranks, so that the sidecar has stacks to read."""
    with contextlib.ExitStack() as stack, log.open("ab") as output:
        for rank in ("0", "1"):
            command = [sys.executable, "-I", distributed.__file__]
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                env=os.environ | {"RANK": rank},
                start_new_session=True,  # Ctrl-C is for the demo, which then ends them
            )
            stack.enter_context(process)
        await asyncio.Future()


async def _crash_loop(engine: SimulatedEngine) -> None:
    for restart in range(_RESTARTS):
        await asyncio.sleep(_LOAD_SECONDS)
        engine.run_out_of_memory()
        await asyncio.sleep(min(_FIRST_RESTART * (1 + restart**2), _MAX_RESTART))
        engine.begin_loading()


async def _client(engine: SimulatedEngine, grows_at: float | None) -> None:
    route = ENGINES[engine.profile.backend].routes[0]
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        for _ in range(_REQUESTS_PER_CLIENT):
            words, tokens = random.randint(20, 400), random.randint(20, 120)
            if grows_at is not None:
                words *= _PROMPT_GROWTH if time.monotonic() > grows_at else 1
                tokens //= 2
            question = user_says("word " * words)
            body = route.body(Ask(engine.profile.model, [question], tokens))
            async with session.post(engine.url + route.path, json=body) as reply:
                await reply.read()
            await asyncio.sleep(random.expovariate(2.0))
