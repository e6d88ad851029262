"""Runs the demo's workers: a simulated engine and a real sidecar each."""

import asyncio
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from agent.demo import scenarios
from agent.demo.workers import WORKERS, DemoWorker

# From a worker and its engine's log. The sidecar's messages go to the file.
StartSidecar = Callable[[DemoWorker, Path, Path], subprocess.Popen[bytes]]


async def run_fleet(folder: Path, start_sidecar: StartSidecar) -> None:
    """Runs until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # The engines have a process of their own, since an engine's children count as part of it.
    command = [sys.executable, "-P", "-m", scenarios.__name__, str(folder)]
    sidecars = []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as engines:
        assert engines.stdout
        await asyncio.to_thread(engines.stdout.readline)
        try:
            for worker in WORKERS:
                sidecars.append(
                    start_sidecar(worker, worker.log_in(folder), worker.messages_in(folder))
                )
            await stop.wait()
        finally:
            for sidecar in sidecars:
                sidecar.terminate()
            for sidecar in sidecars:
                await asyncio.to_thread(sidecar.wait)
