"""A simulated engine with slots and a queue, in virtual time, and a sidecar's verdicts on it."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, replace

from agent.core.engine_setup import setup_of
from agent.core.engine_state import EngineState
from agent.core.inputs import FlagsRead, Scraped
from agent.core.scraped import Scrape
from agent.core.traffic.baseline import Baseline
from agent.core.traffic.findings import Circumstances
from agent.core.traffic.interval import Mean
from agent.core.traffic.limits import ServiceLimits
from agent.core.traffic.meter import TrafficMeter
from agent.core.traffic.recent import RecentTraffic
from agent.core.traffic.waits import Timed
from agent.rulebook import Rulebook
from parsers import events

NOON = 1_798_200_000.0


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
    gpu_slowdown: str | None = None


class SimulatedWorker:
    """It logs as llama.cpp does: a request's times leave out its wait for a slot."""

    def __init__(self, window=300, seed=0, limits=None, **conditions):
        self.given, self._random, self.now = Conditions(**conditions), random.Random(seed), 0.0
        self.state, self.baseline = EngineState(backend="llamacpp"), Baseline()
        self.traffic = RecentTraffic(window, limits or ServiceLimits(), self.baseline)
        self._meter, self._remedies = TrafficMeter(self.state), Rulebook()("llamacpp").remedies
        self._running, self._queue = [], deque()
        self._scrape_interval = min(4, window / 30)
        # What the clients saw: when a request ended, and its time to the first token.
        self.first_tokens = []
        self.restart({})

    def restart(self, flags, kv_tokens=8192):
        counts = ("finished", "prompt_tokens", "output_tokens")
        start = (events.Starting(), events.Described(model="m", counts=counts))
        for event in (*start, events.Capacity(kv_tokens), events.Ready(), FlagsRead(flags)):
            self.state.apply(event)
        self.traffic.end_run()
        self._meter.restart(self.now)

    @property
    def findings(self):
        return {each.id: each for each in self.traffic.watch.findings}

    def run(self, seconds, **changes):
        """Returns the ids of all findings that were shown, and "degraded" if it ever was."""
        self.given, end, seen = replace(self.given, **changes), self.now + seconds, set()
        while self.now < end:
            self._advance(self.now + self._scrape_interval)
            scrape = Scrape(events.Load(len(self._running), len(self._queue)))
            self.state.apply(Scraped(scrape))
            self._meter.observe(scrape, self.now)
            if self._meter.seconds >= self.traffic.interval_seconds:
                interval = self._meter.take(NOON + self.now - self._meter.seconds)
                interval.cpu_wait = Mean.of(1, self.given.cpu_wait)
                interval.gpu_throttled = Mean.of(1, bool(self.given.gpu_slowdown))
                known = Circumstances(
                    setup_of(self.state.run), self._remedies, self.given.gpu_slowdown
                )
                self.traffic.add(interval, known)
                seen |= {*self.findings, *["degraded"] * bool(self.traffic.limits.reason)}
        return seen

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
                self._meter.add_timed([Timed(event.e2e, event.ttft, waited)])
                self.state.apply(event)
            elif self._random.random() < self.given.failing:
                self.state.apply(events.Rejected(self.given.failure))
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
            self.state.apply(events.Preempted())
