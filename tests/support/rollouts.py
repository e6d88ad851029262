"""Simulated engines in virtual time, whose requests become slices as a sidecar makes them."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, replace

from agent.analysis.traffic.interval import Interval, Mean
from agent.analysis.traffic.slices import Slicer
from agent.control.rollouts.judging import Group, judge
from agent.reading.outcomes import Outcomes
from agent.schema.histogram import Histogram
from agent.schema.report import REPORT_VERSION, Report
from tests.control.reports import serving

INTERVAL = 5
# A sidecar reads the engine's gauges and metrics this often.
SCRAPE = 4
_REPORT = Report(REPORT_VERSION, "worker", "first", 0, 0, serving())


@dataclass(frozen=True)
class Setup:
    """An engine that works in steps, and the traffic that it is sent."""

    # In seconds: a step, each sequence in it, each prompt token, and each token in the KV cache.
    step: float = 0.012
    sequence: float = 1.5e-4
    prompt_token: float = 6e-5
    cached_token: float = 6e-8
    slots: int = 64
    queue: int = 40
    slowness: float = 1.0
    failing: float = 0.0
    failure: str = "server_error"
    # Like vLLM's, its times come from scrapes. Otherwise they are logged at once.
    is_scraped: bool = True
    rate: float = 2.0
    prompt: float = 600
    reply: float = 150
    # The standard deviation of the lengths' logarithms.
    spread: float = 0.7
    is_paced: bool = False
    # So many clients that each wait for their reply, in place of `rate`.
    clients: int = 0


ENGINES = {
    "gpu": Setup(),
    "large model": Setup(step=0.03, sequence=4e-4, prompt_token=2e-4, reply=200),
    # Its requests share the processor, so that their time rises steeply with the load.
    "cpu": Setup(0.002, 0.003, 6e-4, 0, slots=4, is_scraped=False, prompt=150, reply=40),
    "one slot": Setup(0.004, 0, 2e-4, 0, slots=1, is_scraped=False, prompt=300, reply=50),
}


@dataclass(eq=False)
class Request:
    arrived: float
    prompt: int
    reply: int
    started: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0


class Engine:
    """A prompt holds up all replies, and then they advance together. It jumps between events."""

    def __init__(self, setup, seed):
        self.setup, self.now = setup, 0.0
        self.running, self.waiting = [], deque()
        self._random = random.Random(seed)
        self._steps, self._pace = 0.0, 1.0
        self._arrival = self._random.random() / setup.rate
        self._events = []
        for _ in range(setup.clients):
            self._arrive(0.0)

    def run_until(self, end):
        """Return the requests that ended, and the kind of each failure."""
        # The machine's speed drifts by a few percent.
        self._pace = self._pace**0.9 * self._random.lognormvariate(0, 0.015)
        while self.now < end:
            while not self.setup.clients and self._arrival <= self.now:
                self._arrive(self._arrival)
                gap = 1 if self.setup.is_paced else self._random.expovariate(1)
                self._arrival += gap / self.setup.rate
            if self.waiting and len(self.running) < self.setup.slots:
                self._start(self.waiting.popleft())
            else:
                self._decode(end if self.setup.clients else min(end, self._arrival))
        events, self._events = self._events, []
        return events

    def _arrive(self, time):
        setup, draw = self.setup, self._random
        if draw.random() < setup.failing:
            self._events.append(setup.failure)
        elif len(self.waiting) >= setup.queue:
            self._events.append("overloaded")
        else:
            factors = (draw.lognormvariate(-(setup.spread**2) / 2, setup.spread) for _ in range(2))
            prompt, reply = (2 + int(mean * next(factors)) for mean in (setup.prompt, setup.reply))
            self.waiting.append(Request(time, prompt, reply))

    def _start(self, request):
        setup = self.setup
        request.started = self.now
        work = setup.step + setup.prompt_token * request.prompt * (1 + request.prompt / 20_000)
        self.now += work * setup.slowness * self._pace * self._random.lognormvariate(0, 0.1)
        request.first_token = self.now
        heapq.heappush(self.running, (self._steps + request.reply - 1, self.now, request))

    def _decode(self, end):
        setup = self.setup
        if not self.running:
            self.now = end
            return
        held = sum(request.prompt + request.reply / 2 for *_, request in self.running)
        step = setup.step + setup.sequence * len(self.running) + setup.cached_token * held
        step *= setup.slowness * self._pace
        left = self.running[0][0] - self._steps
        if self.now + left * step > end:
            self._steps += (end - self.now) / step
            self.now = end
            return
        self._steps, _, request = heapq.heappop(self.running)
        request.ended = self.now = self.now + left * step
        self._events.append(request)
        if setup.clients:
            self._arrive(self.now)


def slices_of(setup, seed, seconds):
    """Return each slice, with the time of the report that takes it to the server."""
    engine, slicer, outcomes = Engine(setup, seed), Slicer(), Outcomes()
    phase = random.Random(seed).randrange(INTERVAL)
    sent, seen, unscraped, failed, gauges, was_open = [], [], [], [], [], 0
    running = waiting = 0
    for second in range(1, seconds + 1):
        for event in engine.run_until(second):
            (failed if isinstance(event, str) else unscraped).append(event)
        if second % SCRAPE == 0 or not setup.is_scraped:
            seen, unscraped = seen + unscraped, []
            running, waiting = len(engine.running), len(engine.waiting)
        gauges.append((running, waiting))
        if second % INTERVAL == phase:
            interval = _interval(second, seen, failed, gauges, running + waiting - was_open)
            outcomes += Outcomes(interval.failed)
            slicer.add(interval, outcomes, 1)
            sent += ((second, one) for one in slicer.take_for(_REPORT, None))
            seen, failed, gauges, was_open = [], [], [], running + waiting
    return sent


def _interval(end, ended, failed, gauges, growth):
    count, seconds = len(ended), len(gauges)
    interval = Interval(
        seconds=seconds,
        began=end - seconds,
        finished=count,
        failed={kind: failed.count(kind) for kind in failed},
        open_growth=growth,
        prompt_length=Mean.of(count, sum(request.prompt for request in ended)),
        output_length=Mean.of(count, sum(request.reply for request in ended)),
        prefill_time=Mean.of(count, sum(r.first_token - r.started for r in ended)),
        running=Mean.of(seconds, sum(running for running, _ in gauges)),
        waiting=Mean.of(seconds, sum(waiting for _, waiting in gauges)),
        busy=Mean.of(seconds, sum(running > 0 for running, _ in gauges)),
    )
    if ended:
        interval.latency = {"e2e": Histogram(), "queue": Histogram()}
        interval.latency["e2e"].observe(*(r.ended - r.arrived for r in ended))
        interval.latency["queue"].observe(*(r.started - r.arrived for r in ended))
    return interval


def readings(baseline, seed, times, workers=(1, 1), **changes):
    """Yield the comparison at each of the times. The candidate is the baseline with `changes`."""
    setups = {"old": baseline, "new": replace(baseline, **changes)}
    groups = [
        {f"{name}-{n}": slices_of(setup, f"{seed} {name} {n}", max(times)) for n in range(count)}
        for (name, setup), count in zip(setups.items(), workers, strict=True)
    ]
    for time in times:
        yield judge(*(_group(group, time) for group in groups))


def _group(sent, time):
    traffic = {name: [one for at, one in own if at <= time] for name, own in sent.items()}
    return Group(list(sent), traffic)
