"""Records a real sidecar's whole reports while a simulated engine serves changing traffic."""

import asyncio
import math
import random
import sys
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from agent.demo.engine import SimulatedEngine
from agent.demo.logs import TgiLog
from agent.demo.profile import Profile, StepCosts
from agent.demo.scheduling import Request
from agent.schema.hardware import Gpu
from benchmarks.programs import Program, free_address

Document = dict[str, Any]
# A replay puts each worker's own values in the place of these.
WORKER = "recorded-worker"
MODEL = "recorded-model"
_PROFILE = Profile("tgi", MODEL, slots=16, costs=StepCosts(step=0.02))
# The engine has been serving for some hours, so its histograms are wide.
_EARLIER_REQUESTS = 50_000
_MEAN_RATE = 4.0
_WAVE_SECONDS = 90.0
# The traffic fills the sidecar's last minute before the recording begins.
_SKIPPED_REPORTS = 12
_PATIENCE = 900.0


def command_of(checkout: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run another version, or else this one."""
    return [sys.executable, "-P", "-m", "agent.cli"], {"PYTHONPATH": checkout} if checkout else {}


async def record(folder: Path, count: int, checkout: str | None = None) -> list[Document]:
    """Return so many reports in a row, of a calibrated worker with two GPUs."""
    folder.mkdir()
    dice = random.Random(0)
    engine = SimulatedEngine(_PROFILE, folder / "engine.log")
    engine.begin_loading()
    await engine.serve()
    _log_earlier_requests(engine.log_path, dice)
    reports: asyncio.Queue[Document] = asyncio.Queue()
    runner, url = await _listen(reports)
    command, env = command_of(checkout)
    sidecar = Program(
        *("run", "--log", engine.log_path, "--engine-url", engine.url, "--id", WORKER),
        *("--state-dir", folder / "state", "--control-url", url, "--price-per-hour", 4),
        *("--label", "region=eu-west", "--label", "rack=r12"),
        *("--calibrate", "idle", "--budget", 30, "--output-tokens", 16),
        command=command,
        env=env,
    )
    try:
        async with asyncio.timeout(_PATIENCE):
            while not (await reports.get())["status"]["calibration"]:
                pass
            clients = asyncio.create_task(_send_requests(engine.url, dice))
            recorded = [await reports.get() for _ in range(_SKIPPED_REPORTS + count)]
            clients.cancel()
    finally:
        sidecar.kill()
        await engine.close()
        await runner.cleanup()
    for report in recorded:
        report["status"]["gpus"] = [msgspec.to_builtins(_gpu(index, dice)) for index in (0, 1)]
    return recorded[_SKIPPED_REPORTS:]


async def _listen(reports: asyncio.Queue[Document]) -> tuple[web.AppRunner, str]:
    """Serve receipts that offer nothing, so that the sidecar's reports are whole."""

    async def take(request: web.Request) -> web.Response:
        posted = (await request.json())["reports"]
        for report in posted:
            reports.put_nowait(report)
        return web.json_response({"accepted": len(posted)})

    app = web.Application()
    app.router.add_post("/api/v1/reports", take)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    host, port = (address := free_address()).split(":")
    await web.TCPSite(runner, host, int(port)).start()
    return runner, f"http://{address}"


def _log_earlier_requests(path: Path, dice: random.Random) -> None:
    log = TgiLog(_PROFILE, 0)
    with path.open("a") as file:
        for _ in range(_EARLIER_REQUESTS):
            prompt, reply = _lengths(dice)
            served = Request(prompt, reply, arrived=0.0, started=dice.lognormvariate(-5, 0.7))
            served.first_token = served.queue + 0.05
            served.last_token = served.first_token + reply * dice.lognormvariate(-3.7, 0.2)
            file.writelines(f"{line}\n" for line in log.finished(served))


def _lengths(dice: random.Random) -> tuple[int, int]:
    return dice.randint(20, 600), dice.randint(10, 110)


async def _send_requests(url: str, dice: random.Random) -> None:
    """Send requests of all lengths at random times, at a rate that rises and falls."""

    async def ask(prompt: int, reply: int) -> None:
        body = {"inputs": "word " * prompt, "parameters": {"max_new_tokens": reply}}
        async with session.post(f"{url}/generate", json=body) as response:
            await response.read()

    elapsed = 0.0
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as requests:
        while elapsed < _PATIENCE:
            rate = _MEAN_RATE * (1 + 0.4 * math.sin(math.tau * elapsed / _WAVE_SECONDS))
            await asyncio.sleep(pause := dice.expovariate(rate))
            elapsed += pause
            requests.create_task(ask(*_lengths(dice)))


def _gpu(index: int, dice: random.Random) -> Gpu:
    """Return made-up readings, which differ in each report."""
    uuid = f"GPU-8f6a1c2e-0000-4000-8000-0123456789a{index}"
    return Gpu(
        uuid=uuid,
        id=uuid,
        name="NVIDIA H100 80GB HBM3",
        index=index,
        pci_bus_id=f"00000000:1{index}:00.0",
        used=True,
        memory_total=85_520_809_984,
        memory_used=2**36 + dice.randrange(2**24),
        utilization=dice.randint(70, 99) / 100,
        power=round(dice.uniform(450, 650), 3),
        power_limit=700.0,
        power_limit_default=700.0,
        temperature=dice.randint(66, 72),
        throttle_reasons=[],
        clock=dice.randrange(1890, 1981, 15),
        clock_max=1980,
        pcie_generation=5,
        pcie_generation_max=5,
        pcie_width=16,
        pcie_width_max=16,
    )
