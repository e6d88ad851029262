"""Runs the real load generator against a simulated scheduler, on a clock that never waits."""

import asyncio
import contextlib
import selectors
import time
from unittest import mock

from agent.demo.scheduling import Request, scheduler_for
from agent.engines.dialect import Description
from agent.engines.generation import Chunk
from agent.loadtest.calibrate.plan import Options, Plan
from agent.loadtest.calibrate.run import calibrate
from agent.schema.scrape import Scrape
from parsers.events import Load


class _Clock(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


def run(main):
    """`main` is an async function. Sleeping takes no time, and computing none of the clock's."""
    clock = _Clock()
    with (
        mock.patch.object(time, "monotonic", lambda: clock.now),
        mock.patch.object(time, "process_time", lambda: 0.0),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(main())


class VirtualEngine:
    """Takes the place of the HTTP sender and of the guard's client. A word is a token."""

    def __init__(self, profile, new_scheduler=scheduler_for):
        self.profile = profile
        self.scheduler = new_scheduler(profile)
        self.open = self.most_open = self.asked = 0

    async def fault(self):
        """The kind of error that the next request fails with. Tests replace it."""

    async def send(self, ask, due, reply):
        await reply.begin(due)
        self.asked += 1
        if error := await self.fault():
            await asyncio.sleep(0.001)
            reply.error = error
            return
        request = Request(len(ask.prompt.split()), ask.output_tokens)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            async with contextlib.aclosing(self.scheduler.generate(request)) as tokens:
                async for _ in tokens:
                    reply.take(Chunk(has_output=True), time.monotonic())
        finally:
            self.open -= 1
        counts = {"prompt_tokens": request.prompt_tokens, "output_tokens": request.generated}
        reply.take(Chunk(is_last=True, **counts), None)

    async def aclose(self):
        pass

    def scrape(self, _backend, _role):
        scheduler = self.scheduler
        usage = scheduler.kv_used / self.profile.kv_tokens
        return Scrape(Load(len(scheduler.running), len(scheduler.waiting), usage))

    def calibrate(self, *, describes=(), **options):
        async def in_this_thread(function, *arguments):
            return function(*arguments)

        facts = {
            "backend": "vllm",
            "context_tokens": self.profile.context_tokens,
            **dict(describes),
        }
        plan = Plan("http://engine", None, Description(**facts), Options(**options))
        with (
            mock.patch("agent.loadtest.generator.load.HttpSender", lambda *_: self),
            mock.patch("agent.loadtest.calibrate.guard.EngineClient", lambda *_, **__: self),
            mock.patch("agent.loadtest.calibrate.run.examine", lambda *_: (plan.engine, None)),
            mock.patch.object(asyncio, "to_thread", in_this_thread),
        ):
            return run(lambda: calibrate(plan))
