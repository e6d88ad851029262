"""Measures the loads that the user names: sample, shape, schedule, run and analyse each."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from agent.engines.catalog import ENGINES
from agent.engines.client import EngineClient, EngineError, KeyNeededError
from agent.errors import CommandError
from agent.loadtest.bench.plan import BenchOptions, RequestPlan
from agent.loadtest.generator.load import ClientLoad, LoadGenerator, as_embedding_server
from agent.loadtest.generator.processes import MultiProcessGenerator
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.results import BenchResult, BenchRun, Level
from agent.loadtest.generator.statistics import CPU_BOUND, summarise
from agent.loadtest.generator.target import Target
from agent.loadtest.workloads.prompts import Prompts, PromptSizer, synthetic_prompt
from agent.schema.calibration import Setup
from parsers.redact import redact

logger = logging.getLogger(__name__)

_STREAMS_PER_PROCESS = 256
# A shorter run is mostly the opening of its connections.
_LONG_ENOUGH_TO_JUDGE = 2.0
# Writing a profile out can take minutes.
_PROFILER_TIMEOUT = 600.0
_RATES = (
    "requests_per_second",
    "prompt_tokens_per_second",
    "output_tokens_per_second",
    "images_per_second",
    "embeddings_per_second",
    "goodput",
)


class Observer(Protocol):
    def run_begins(self, level: Level, requests: int) -> None: ...

    def replied(self, reply: Reply) -> None: ...


async def bench(
    target: Target, options: BenchOptions, requests: RequestPlan, observer: Observer, setup: Setup
) -> BenchResult:
    """Cancelling it ends the load and keeps what was measured."""
    engine = target.engine
    model = engine.model and redact(engine.model)
    result = BenchResult(
        backend=engine.backend,
        engine_version=engine.version,
        model=model,
        setup=setup,
        time=time.time(),
    )
    try:
        sizer = await asyncio.to_thread(_prompt_sizer, target)
        runner = _Runner(target, options, requests, sizer, observer, result.runs)
        for level in options.levels:
            processes = options.processes or _first_guess_of_processes(level)
            await runner.run(level, processes)
            while not options.processes and _wants_more_processes(result.runs[-1]):
                processes *= 2
                logger.info("The load generator was the limit. Trying %d processes.", processes)
                await runner.run(level, processes)
                del result.runs[-2]
    except asyncio.CancelledError:
        result.interrupted = True
    except CommandError as error:
        result.error = str(error)
    return result


@dataclass
class _Runner:
    target: Target
    options: BenchOptions
    requests: RequestPlan
    sizer: PromptSizer
    observer: Observer
    runs: list[BenchRun]

    async def run(self, level: Level, processes: int) -> None:
        """Adds the run to `runs`, also if it is cut off."""
        target, options = self.target, self.options
        warm_up, measured = self.requests.phases(level)
        self.observer.run_begins(level, len(warm_up.jobs) + len(measured.jobs))
        prompts = Prompts(options.seed, self.sizer, nonces=options.nonces)
        replies: list[Reply] = []

        def record(reply: Reply) -> None:
            replies.append(reply)
            self.observer.replied(reply)

        processes = min(processes, level.concurrency or processes)
        load = (
            LoadGenerator(target, prompts, record)
            if processes == 1
            else MultiProcessGenerator(target, prompts, record, processes)
        )
        client_load = ClientLoad()
        try:
            async with contextlib.aclosing(load):
                await load.run(warm_up)
                embedder = await as_embedding_server(target, replies)
                replies.clear()
                if embedder is None:
                    async with _profiling(target) if options.profile else contextlib.nullcontext():
                        client_load = await load.run(measured)
        finally:
            if any(reply.measured for reply in replies):
                self.runs.append(self._analyse(level, replies, client_load, processes))
        if embedder:
            logger.info("The engine serves embeddings only, so the test measures those.")
            self.target = embedder
            await self.run(level, processes)

    def _analyse(
        self, level: Level, replies: list[Reply], client_load: ClientLoad, processes: int
    ) -> BenchRun:
        gpus, limits = self.options.gpus, self.options.limits
        run = summarise(replies, level.concurrency, client_load, limits, self.target.product)
        run.rate = None if level.rate == math.inf else level.rate
        run.time_scale, run.processes, run.gpus = level.time_scale, processes, gpus
        if gpus:
            rates = {name: getattr(run, name) for name in _RATES}
            run.per_gpu = {name: rate / gpus for name, rate in rates.items() if rate is not None}
        return run


def _prompt_sizer(target: Target) -> PromptSizer:
    """From the engine's tokenizer if it has a route for that; replies then refine it."""
    client, sizer = EngineClient(target.url, target.api_key), PromptSizer()
    for words in (0, 200):
        if (tokens := client.count_tokens(target.engine, synthetic_prompt(words, 0))) is None:
            break
        sizer.learn(words, tokens)
    return sizer


@contextlib.asynccontextmanager
async def _profiling(target: Target) -> AsyncIterator[None]:
    profiler = ENGINES[target.engine.backend].profiler
    assert profiler is not None  # the options have been checked
    client = EngineClient(target.url, target.api_key)
    try:
        await asyncio.to_thread(client.command, profiler.start, _PROFILER_TIMEOUT)
    except KeyNeededError as error:
        raise EngineError(
            f"The engine refused to start its profiler. Start it with {profiler.key_flag}, "
            "and set ENGINEWATCH_ENGINE_API_KEY to that key."
        ) from error
    except EngineError as error:
        raise EngineError(f"Start the engine with its profiler enabled. {error}") from error
    except asyncio.CancelledError:
        client.command(profiler.stop, _PROFILER_TIMEOUT)
        raise
    try:
        yield
    finally:
        # It is not awaited, so that a second Ctrl-C cannot skip it.
        client.command(profiler.stop, _PROFILER_TIMEOUT)


def _spare_cores() -> int:
    """The engine may be on this machine, and keeps at least half."""
    return max(1, len(os.sched_getaffinity(0)) // 2)


def _first_guess_of_processes(level: Level) -> int:
    return min(math.ceil((level.concurrency or 1) / _STREAMS_PER_PROCESS), _spare_cores())


def _wants_more_processes(run: BenchRun) -> bool:
    is_bound = (run.client_cpu or 0) > CPU_BOUND and (run.wall_time or 0) > _LONG_ENOUGH_TO_JUDGE
    return is_bound and 2 * run.processes <= min(_spare_cores(), run.concurrency or math.inf)
