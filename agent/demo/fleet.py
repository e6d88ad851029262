"""The demo's boxes: a simulated engine and a real sidecar each."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple

import aiohttp

from agent.demo.engine import SimulatedEngine
from agent.demo.logs import Profile
from agent.engines.generation import Ask, user_says
from agent.engines.registry import DIALECTS

_LOAD_SECONDS = 2.0
_BUDGET_SECONDS = 15
# Customers wait for calibration, which would give way to them.
_CUSTOMERS_AFTER = _LOAD_SECONDS + _BUDGET_SECONDS + 8
_OOM_AFTER = 14.0
_STUCK_AFTER = 10
_REQUESTS_PER_CUSTOMER = 5000


class Box(NamedTuple):
    name: str
    profile: Profile
    fate: Literal["serves", "runs out of memory", "hangs"] = "serves"


BOXES = (
    Box("sim-tgi-1", Profile("tgi", slots=8, tpot=0.006)),
    Box("sim-tgi-2", Profile("tgi", slots=8, tpot=0.006), "hangs"),
    Box("sim-vllm-1", Profile("vllm", "simulated/code-34b", slots=8, tpot=0.008)),
    Box("sim-vllm-2", Profile("vllm", "simulated/code-34b", tpot=0.004), "runs out of memory"),
    Box("sim-llamacpp-1", Profile("llamacpp", "simulated/small-3b.gguf", slots=2, tpot=0.012)),
)


async def run_fleet(folder: Path, control_url: str, token: str) -> None:
    """Runs until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    engines = [SimulatedEngine(box.profile, folder / f"{box.name}.log") for box in BOXES]
    sidecars = []
    try:
        for box, engine in zip(BOXES, engines, strict=True):
            engine.begin_loading()
            sidecars.append(_start_sidecar(box, engine, control_url, token))
        lives = [asyncio.create_task(_live(*pair)) for pair in zip(BOXES, engines, strict=True)]
        await stop.wait()
        for life in lives:
            life.cancel()
    finally:
        for sidecar in sidecars:
            sidecar.terminate()
        for sidecar in sidecars:
            await asyncio.to_thread(sidecar.wait)
        for engine in engines:
            await engine.close()


def _start_sidecar(
    box: Box, engine: SimulatedEngine, control_url: str, token: str
) -> subprocess.Popen[bytes]:
    options = {
        "id": box.name,
        "label": "simulated=true",
        "log": engine.log_path,
        "state-dir": engine.log_path.with_suffix(".state"),
        "listen": "127.0.0.1:0",
        "control-url": control_url,
        "interval": 2,
        "budget": _BUDGET_SECONDS,
        "stuck-after": _STUCK_AFTER,
    }
    # The user's own settings are for real engines.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ENGINEWATCH_")}
    with engine.log_path.with_suffix(".sidecar").open("wb") as messages:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "agent.cli", "run"]
            + [f"--{name}={value}" for name, value in options.items()],
            env={**environment, "ENGINEWATCH_TOKEN": token},
            stderr=messages,
        )


async def _live(box: Box, engine: SimulatedEngine) -> None:
    if box.fate == "hangs":
        return
    await asyncio.sleep(_LOAD_SECONDS)
    await engine.serve()
    if box.fate == "runs out of memory":
        await asyncio.sleep(_OOM_AFTER)
        await engine.run_out_of_memory()
        return
    await asyncio.sleep(_CUSTOMERS_AFTER)
    await asyncio.gather(*(_customer(engine) for _ in range(max(1, box.profile.slots // 3))))


async def _customer(engine: SimulatedEngine) -> None:
    route = DIALECTS[engine.profile.backend].routes[0]
    async with aiohttp.ClientSession() as session:
        for _ in range(_REQUESTS_PER_CUSTOMER):
            prompt = "word " * random.randint(20, 400)
            body = route.body(
                Ask(engine.profile.model, [user_says(prompt)], random.randint(20, 200))
            )
            async with session.post(engine.url + route.path, json=body) as reply:
                await reply.read()
            await asyncio.sleep(random.expovariate(1.0))
