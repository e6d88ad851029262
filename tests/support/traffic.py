"""A simulated engine with slots and a queue, in virtual time, and a sidecar's verdicts on it."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, replace

from parsers import events
from tests.support.traffic_watch import VirtualSidecar


@dataclass
class Conditions:
    rate: float = 1.0
    prompt: int = 200
    reply: int = 100
    # The standard deviation of the lengths' logarithms.
    spread: float = 0.6
    slots: int = 4
    slowness: float = 1.0
    cached: float = 0.0
    failing: float = 0.0
    failure: str = "overloaded"
    preempted: float = 0.0
    cpu_wait: float = 0.02
    is_gpu_hot: bool = False


class SimulatedWorker:
    """It logs as llama.cpp does: a request's times leave out its wait for a slot."""

    def __init__(self, window=300, seed=0, slo_ttft=None, slo_e2e=None, **conditions):
        self.given = Conditions(**conditions)
        self.sidecar = VirtualSidecar(window, slo_ttft, slo_e2e)
        self.now = 0.0
        self._random = random.Random(seed)
        self._running = []
        self._queue = deque()
        # What the clients saw: when a request ended, and its time to the first token.
        self.first_tokens = []
        self.restart({})

    def restart(self, flags, kv_tokens=8192):
        self.sidecar.see_start(flags, kv_tokens)
        self._let_sidecar_look()

    def reload(self):
        self.sidecar.see(events.Reloading())
        self.sidecar.see(events.Ready())

    def run(self, seconds, **changes):
        """Returns the ids of all findings that were shown, and "degraded" if it ever was."""
        self.given = replace(self.given, **changes)
        end = self.now + seconds
        seen = set()
        while self.now < end:
            self._advance(self.now + self.sidecar.scrape_interval)
            self._let_sidecar_look()
            seen.update(self.sidecar.findings)
            if self.sidecar.degradation:
                seen.add("degraded")
        return seen

    def _let_sidecar_look(self):
        self.sidecar.take_turn(
            self.now,
            running=len(self._running),
            waiting=len(self._queue),
            cpu_wait=self.given.cpu_wait,
            is_gpu_hot=self.given.is_gpu_hot,
        )

    def _advance(self, until):
        while True:
            arrival = self.now + (
                self._random.expovariate(self.given.rate) if self.given.rate else 1e9
            )
            ending = self._running[0][0] if self._running else 1e18
            self.now = min(arrival, ending, until)
            if self.now == until:
                return
            if self.now == ending:
                _, waited, event = heapq.heappop(self._running)
                self.first_tokens.append((self.now, waited + event.ttft))
                self.sidecar.see_success(event, waited)
            elif self._random.random() < self.given.failing:
                self.sidecar.see(events.Rejected(self.given.failure))
            elif len(self._queue) < 40:  # more clients would give up
                self._queue.append(self.now)
            while self._queue and len(self._running) < self.given.slots:
                self._begin(self.now - self._queue.popleft())

    def _begin(self, waited):
        given, noise = self.given, self._random.lognormvariate
        prompt, reply = (
            2 + int(mean * noise(0, given.spread)) for mean in (given.prompt, given.reply)
        )
        cached, pace = int(prompt * given.cached), given.slowness * noise(0, 0.1)
        prefill = pace * (0.01 + 2e-4 * (prompt - cached))
        per_token = pace * 0.01 * (1 + 0.1 * len(self._running))
        e2e = prefill + (reply - 1) * per_token
        event = events.Finished(prompt, reply, e2e, None, prefill, per_token, cached_tokens=cached)
        heapq.heappush(self._running, (self.now + e2e, waited, event))
        if self._random.random() < given.preempted:
            self.sidecar.see(events.Preempted())
