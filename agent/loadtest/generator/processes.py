"""The same load from several processes, which take their jobs from one counter."""

import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized

from msgspec.structs import replace

from agent.errors import CommandError
from agent.loadtest.generator.load import LEAD, ClientLoad, LoadGenerator
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.schedule import Phase
from agent.loadtest.generator.target import Target
from agent.loadtest.workloads.prompts import Prompts


class MultiProcessGenerator:
    """Like `LoadGenerator`. Its processes and connections last from warm-up to the run's end."""

    def __init__(
        self, target: Target, prompts: Prompts, record: Callable[[Reply], None], processes: int
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._record = record
        self._counter = context.Value("q", 0)
        self._answers: asyncio.Queue[ClientLoad | Exception] = asyncio.Queue()
        self._pipes = []
        self._processes = []
        for _ in range(processes):
            ours, theirs = context.Pipe()
            arguments = (theirs, self._counter, target, prompts)
            self._processes.append(context.Process(target=_work, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
            asyncio.get_running_loop().add_reader(ours, self._receive, ours)

    async def aclose(self) -> None:
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            asyncio.get_running_loop().remove_reader(pipe)
            process.kill()
            process.join()
            pipe.close()

    async def run(self, phase: Phase) -> ClientLoad:
        self._counter.value = 0
        for index, pipe in enumerate(self._pipes):
            clients = phase.concurrency and len(range(index, phase.concurrency, len(self._pipes)))
            pipe.send(replace(phase, concurrency=clients))
        # The clock starts only when all are ready.
        await self._from_all()
        start = time.monotonic() + LEAD
        for pipe in self._pipes:
            pipe.send(start)
        return ClientLoad(*map(max, zip(*await self._from_all(), strict=True)))

    async def _from_all(self) -> list[ClientLoad]:
        client_loads = []
        for _ in self._pipes:
            if isinstance(answer := await self._answers.get(), Exception):
                raise CommandError("A load process died. Try fewer --processes.") from answer
            client_loads.append(answer)
        return client_loads

    def _receive(self, pipe: Connection) -> None:
        try:
            message = pipe.recv()
        except (EOFError, OSError) as error:
            asyncio.get_running_loop().remove_reader(pipe)
            message = error
        if isinstance(message, Reply):
            self._record(message)
        else:
            self._answers.put_nowait(message)


def _work(pipe: Connection, counter: "Synchronized[int]", target: Target, prompts: Prompts) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent

    def next_job() -> int:
        with counter.get_lock():
            counter.value += 1
            return counter.value - 1

    async def serve() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        load = LoadGenerator(target, prompts, pipe.send)
        while True:
            phase = await asyncio.to_thread(pipe.recv)
            pipe.send(ClientLoad())
            pipe.send(await load.run(phase, next_job, start=pipe.recv()))

    asyncio.run(serve())
