"""When a simulated engine produces each token: at fixed times, or in shared steps."""

import asyncio
import itertools
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from agent.demo.profile import Profile, StepCosts


@dataclass(eq=False)
class Request:
    prompt_tokens: int
    output_tokens: int
    number: int = 0
    slot: int = 0
    # Its tokens in the KV cache. A preemption empties them.
    cached: int = 0
    generated: int = 0
    arrived: float = field(default_factory=lambda: time.monotonic())
    started: float | None = None
    first_token: float = 0.0
    last_token: float = 0.0
    tokens: asyncio.Queue[int] = field(default_factory=asyncio.Queue)

    @property
    def queue(self) -> float:
        return (self.started or self.arrived) - self.arrived

    @property
    def prefill(self) -> float:
        return self.first_token - self.arrived - self.queue

    @property
    def decode(self) -> float:
        return self.last_token - self.first_token

    @property
    def uncached(self) -> int:
        """The tokens to compute before the next one comes: 1 while it decodes."""
        return self.prompt_tokens + self.generated - self.cached


class Scheduler:
    def __init__(self, profile: Profile, on_start: Callable[[Request], None]) -> None:
        self.profile = profile
        self._on_start = on_start
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.prompt_tokens = self.generated = self.preemptions = 0
        # Clear it, and the engine stalls.
        self.moving = asyncio.Event()
        self.moving.set()
        self._numbers = itertools.count()
        self._stepping: asyncio.Task[None] | None = None

    @property
    def kv_used(self) -> int:
        return sum(each.prompt_tokens + each.generated for each in self.running)

    def generate(self, request: Request) -> AsyncGenerator[int, None]:
        """The index of each token as it is produced. Closing it aborts the request."""
        raise NotImplementedError

    def stop(self) -> None:
        if self._stepping is not None:
            self._stepping.cancel()

    def _start(self, request: Request) -> None:
        self.waiting.remove(request)
        taken = {each.slot for each in self.running}
        request.slot = next(slot for slot in itertools.count() if slot not in taken)
        self.running.append(request)
        if request.started is None:
            request.number, request.started = next(self._numbers), time.monotonic()
            self._on_start(request)

    def _produce(self, request: Request) -> None:
        request.last_token = time.monotonic()
        if not request.generated:
            request.first_token = request.last_token
            self.prompt_tokens += request.prompt_tokens
        request.generated += 1
        self.generated += 1

    def _remove(self, request: Request) -> None:
        for requests in (self.running, self.waiting):
            if request in requests:
                requests.remove(request)


class FixedScheduler(Scheduler):
    """Each slot decodes at full speed, so throughput is flat beyond the slots."""

    def __init__(self, profile: Profile, on_start: Callable[[Request], None]) -> None:
        super().__init__(profile, on_start)
        self._slots = asyncio.Semaphore(profile.slots)

    async def generate(self, request: Request) -> AsyncGenerator[int, None]:
        self.waiting.append(request)
        try:
            async with self._slots:
                self._start(request)
                first = time.monotonic() + self.profile.ttft
                for index in range(request.output_tokens):
                    # Against the start, so that late wake-ups do not add up.
                    await asyncio.sleep(first + index * self.profile.tpot - time.monotonic())
                    await self.moving.wait()
                    self._produce(request)
                    yield index
        finally:
            self._remove(request)


class BatchScheduler(Scheduler):
    """Continuous batching with chunked prefill. A full KV cache preempts the newest request."""

    def __init__(self, profile: Profile, on_start: Callable[[Request], None]) -> None:
        super().__init__(profile, on_start)
        self._rng = random.Random(0)

    async def generate(self, request: Request) -> AsyncGenerator[int, None]:
        self.waiting.append(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        try:
            for _ in range(request.output_tokens):
                yield await request.tokens.get()
        finally:
            self._remove(request)

    async def _run(self) -> None:
        due = time.monotonic()
        while self.running or self.waiting:
            batch = self._next_batch()
            due += self._duration(batch)
            await asyncio.sleep(due - time.monotonic())
            if not self.moving.is_set():
                await self.moving.wait()
                due = time.monotonic()
            for request, tokens in batch:
                request.cached += tokens
                if not request.uncached:
                    request.tokens.put_nowait(request.generated)
                    self._produce(request)
                    if request.generated == request.output_tokens:
                        self._remove(request)

    def _next_batch(self) -> list[tuple[Request, int]]:
        """Each request in the step, and how many of its tokens are computed."""
        profile = self.profile
        while len(self.running) > 1 and self.kv_used > profile.kv_tokens:
            self.waiting.appendleft(self.running.pop())
            self.waiting[0].cached = 0
            self.preemptions += 1
        batch: list[tuple[Request, int]] = []
        room = profile.batch_tokens
        while room and (len(batch) < len(self.running) or self._admit()):
            request = self.running[len(batch)]
            batch.append((request, min(room, request.uncached)))
            room -= batch[-1][1]
        return batch

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.profile.slots:
            return False
        if self.running and self.kv_used + self.waiting[0].uncached > self.profile.kv_tokens:
            return False
        self._start(self.waiting[0])
        return True

    def _duration(self, batch: list[tuple[Request, int]]) -> float:
        costs = self.profile.costs or StepCosts()
        seconds = costs.step
        for request, tokens in batch:
            if request.generated and request.uncached == 1:
                seconds += costs.sequence + costs.cached_token * request.cached
            else:
                before = request.cached + tokens / 2
                seconds += tokens * (costs.prefill_token + costs.attention * before)
        return seconds * self._rng.lognormvariate(0, costs.jitter)


def scheduler_for(
    profile: Profile, on_start: Callable[[Request], None] = lambda _: None
) -> Scheduler:
    return (BatchScheduler if profile.costs else FixedScheduler)(profile, on_start)
