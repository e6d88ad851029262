"""Cuts an engine's running totals into intervals."""

from collections import Counter, deque
from typing import NamedTuple

from agent.core.engine_state import EngineState
from agent.core.histogram import Histogram
from agent.core.scraped import Scrape
from agent.core.traffic.interval import Interval, Mean
from parsers.events import Load
from parsers.registry import BACKENDS

_CLIENTS_OWN = ("invalid_request", "cancelled")
_TOKENS = ("prompt_tokens", "output_tokens")
_CLIENTS_WAITS = ("ttft", "e2e")
# A request that ends during a scrape spoils that reading, so the middle one of these counts.
_HTTP_DELAYS = 9
# A scrape that took longer has waited for a step, or for a network that clients may not use.
_MAX_ROUND_TRIP = 0.005
# The quickest of this many scrapes stands for the web server's share of a request.
_ROUND_TRIPS = 9
_GAUGES = ("running", "waiting", "kv_usage")


class _Logged(NamedTuple):
    """The totals that the log has given."""

    counts: Counter[str]
    errors: Counter[str]
    histograms: dict[str, Histogram]

    @classmethod
    def of(cls, state: EngineState) -> "_Logged":
        names = ("finished", "embeddings", *_TOKENS)
        counts = {name: getattr(state.requests, name) or 0 for name in names}
        counts |= {"reloads": state.run.reloads, **state.logged_counts}
        histograms = {name: each.copy() for name, each in state.histograms.items()}
        return cls(Counter(counts), Counter(state.faults.totals), histograms)


class TrafficMeter:
    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._scrape: Scrape | None = None
        self._scraped_at = 0.0
        self._http_delays = deque[float](maxlen=_HTTP_DELAYS)
        self._round_trips = deque[float](maxlen=_ROUND_TRIPS)
        self.restart(0.0)

    def _begin(self, now: float, logged: _Logged | None = None) -> None:
        self._began = self._now = now
        self._logged, self._load = logged or _Logged.of(self._state), self._state.run.load
        self._open_before = _open(self._load)
        self._gains: list[Scrape] = []
        self._gauges = dict.fromkeys(_GAUGES, 0.0)
        self._gauge_seconds = dict.fromkeys(_GAUGES, 0.0)
        self._busy_seconds = 0.0
        self._longest_queue = 0

    @property
    def seconds(self) -> float:
        return self._now - self._began

    @property
    def scrape_age(self) -> float:
        return self._now - self._scraped_at

    def restart(self, now: float) -> None:
        """Nothing that has happened so far is part of the next interval."""
        self._begin(now)
        self._queue_seconds = 0.0

    def observe(self, scrape: Scrape | None, now: float) -> None:
        """The first scrape of a start is not counted, since it holds history or a warm-up."""
        seconds, load = now - self._now, self._load
        for name in _GAUGES:
            if (value := getattr(load, name)) is not None:
                self._gauges[name] += value * seconds
                self._gauge_seconds[name] += seconds
        self._busy_seconds += seconds if load.running else 0
        self._longest_queue = max(self._longest_queue, load.waiting or 0)
        self._now, self._load = now, self._state.run.load
        if scrape is not None and scrape is not self._scrape:
            if self._scrape is not None and scrape.follows(self._scrape):
                self._gains.append(scrape.since(self._scrape))
            if scrape.round_trip is not None and scrape.round_trip <= _MAX_ROUND_TRIP:
                self._round_trips.append(scrape.round_trip)
            self._scrape, self._scraped_at = scrape, now

    def forget_scrape(self) -> None:
        self._scrape = None
        self._http_delays.clear()
        self._round_trips.clear()

    def take(self, began: float) -> Interval:
        """Ends the interval, which began at this Unix time, and begins the next."""
        interval = Interval(seconds=self.seconds, began=began)
        before, now = self._logged, _Logged.of(self._state)
        counts = now.counts - before.counts
        self._add_logged(interval, counts, before, now)
        self._add_scraped(interval)
        for name in _GAUGES:
            setattr(interval, name, Mean.of(self._gauge_seconds[name], self._gauges[name]))
        interval.busy = Mean.of(self._gauge_seconds["running"], self._busy_seconds)
        interval.open_growth = _open(self._load) - self._open_before
        counters = self._scrape.counters if self._scrape else {}
        if "prompts" not in counters:
            interval.prompt_length = Mean.of(interval.finished, interval.prompt_tokens)
        if "replies" not in counters:
            interval.output_length = Mean.of(interval.finished, interval.output_tokens)
        interval.arrival_rate = Mean.of(interval.seconds, interval.arrivals)
        self._add_queue_wait(interval, counts["unlisted"] / 1e6)
        self._add_delay(interval, counts)
        self._begin(self._now, now)
        return interval

    def _add_logged(
        self, interval: Interval, counts: Counter[str], before: _Logged, now: _Logged
    ) -> None:
        state = self._state
        if state.requests.finished is not None and "finished" not in state.run.scraped:
            interval.finished = counts["finished"]
        for name in state.run.logged.intersection(_TOKENS):
            setattr(interval, name, counts[name])
        if "cached_tokens" in state.logged_counts:
            interval.cached_tokens = counts["cached_tokens"]
        if "preemptions" in state.logged_counts:
            interval.preemptions = counts["preemptions"]
        # A logged preemption is among the errors, but its request goes on.
        errors = now.errors - before.errors - Counter(overloaded=counts["preemption_lines"])
        interval.failed = {kind: n for kind, n in errors.items() if kind not in _CLIENTS_OWN}
        interval.embeddings, interval.reloads = counts["embeddings"], counts["reloads"]
        for name, histogram in now.histograms.items():
            if (gain := histogram.since(before.histograms.get(name))).buckets:
                interval.latency[name] = gain

    def _add_scraped(self, interval: Interval) -> None:
        if self._scrape is None:
            return
        logged, gained = self._state.run.logged, Counter[str]()
        for gain in self._gains:
            gained.update(gain.tokens | gain.counters)
            for name, buckets in gain.histograms.items():
                if name not in logged and any(buckets.counts):
                    interval.latency.setdefault(name, Histogram()).add(buckets.refined())
                    interval.approximate |= {name}
        known = {*self._scrape.tokens} - logged | {*self._scrape.counters}
        for name in known.intersection((*_TOKENS, "cached_tokens", "preemptions")):
            setattr(interval, name, round(gained[name]))
        # A stream's access line comes at its start, and says 200 even if it fails later.
        if "finished" in self._scrape.counters and not self._state.requests.embeddings:
            interval.finished = round(gained["finished"])
        if gained["failed"] > interval.failed.get("server_error", 0):
            interval.failed["server_error"] = round(gained["failed"])

        def mean(count: str, total: str) -> Mean:
            return Mean.of(gained[count], gained[total] if total in known else None)

        interval.prompt_length = mean("prompts", "prompt_lengths")
        interval.output_length = mean("replies", "reply_lengths")
        interval.prefill_time = mean("prefills", "prefill_seconds")

    def _add_queue_wait(self, interval: Interval, unlisted: float) -> None:
        latency, backend = interval.latency, BACKENDS.get(self._state.backend or "")
        omits_queue = backend is not None and backend.times_omit_queue
        if not interval.prefill_time.count and (ttft := latency.get("ttft")):
            queue = 0.0 if omits_queue else interval.mean_latency("queue")
            if queue is not None:
                interval.prefill_time = Mean.of(ttft.count, max(0.0, ttft.sum - queue * ttft.count))
        if not (omits_queue and interval.waiting.count and "queue" not in self._state.run.logged):
            return
        # By Little's law, the time spent in the queue is shared among the requests that end.
        # Unlisted waits are a guess, so the mean queue may not exceed the longest one sampled.
        most = self._longest_queue * interval.waiting.count
        self._queue_seconds += min(interval.waiting.sum + unlisted, most)
        if ended := latency.get("e2e"):
            wait = self._queue_seconds / (ended.count + interval.failures)
            latency["queue"] = Histogram()
            latency["queue"].observe(*[wait] * ended.count)
            delayed = latency.keys() & _CLIENTS_WAITS if wait else set()
            latency |= {name: latency[name].shifted(wait) for name in delayed}
            interval.estimated = frozenset({"queue", *delayed})
        if ended or interval.failures or not _open(self._load):
            self._queue_seconds = 0.0

    def _add_delay(self, interval: Interval, counts: Counter[str]) -> None:
        """Adds the time that clients wait and the engine's own timers leave out."""
        delays, latency = self._http_delays, interval.latency
        delays += (delay for gain in self._gains if (delay := gain.http_delay()) is not None)
        if delays and "e2e" not in self._state.run.logged:
            delay = sorted(delays)[(len(delays) - 1) // 2]
        else:
            logged = (counts["delay"] + counts["held_up"]) / 1e6
            delay = logged / latency["e2e"].count if "e2e" in latency else 0.0
            delay += min(self._round_trips, default=0.0)
        if not delay:
            return
        for name in latency.keys() & _CLIENTS_WAITS:
            latency[name] = latency[name].shifted(delay)
            if counts["held_up"]:
                interval.estimated |= {name}
        if ended := latency.get("e2e"):
            interval.delay = Mean.of(ended.count, delay * ended.count)


def _open(load: Load) -> int:
    return (load.running or 0) + (load.waiting or 0)
