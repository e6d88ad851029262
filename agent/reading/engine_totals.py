"""The part of an engine's state that adds up requests, tokens and latencies."""

from collections.abc import Sequence

import msgspec

from agent.reading import inputs
from agent.reading.engine_run import EngineRun
from agent.reading.fault_counter import FaultCounter
from agent.reading.lateness import Lateness
from agent.reading.ledger import Ledger
from agent.reading.outcomes import EMBEDDED, FINISHED, Outcomes
from agent.schema.histogram import CoarseHistogram, Histogram
from agent.schema.scrape import Scrape
from agent.schema.status import Latencies, Requests
from parsers import events
from parsers.events import Load, Phase


class EngineTotals(msgspec.Struct):
    """Only `EngineState.apply` changes it."""

    phase: Phase = "unknown"
    run: EngineRun = msgspec.field(default_factory=EngineRun, name="life")
    requests: Requests = msgspec.field(default_factory=Requests)
    histograms: dict[str, Histogram] = {}
    scraped_histograms: dict[str, CoarseHistogram] = {}
    faults: FaultCounter = msgspec.field(default_factory=FaultCounter)
    # Rises with each step of a start or of a request, so that a clock outside can see a hang.
    progress: int = 0
    # The total falls when a success turns out to be a refusal, which a counter must not.
    most_finished: int = 0
    preemptions: int | None = None
    # Further totals from the log, which only the recent figures use.
    logged_counts: dict[str, int] = {}
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    own_load: inputs.OwnLoad = msgspec.field(default_factory=inputs.OwnLoad)
    lateness: Lateness = msgspec.field(default_factory=Lateness)

    def _scraped(self, scrape: Scrape | None) -> None:
        """Takes from a scrape what the log has not supplied."""
        run = self.run
        run.scraped_load = scrape.load if scrape else Load()
        if scrape is None:
            return
        if scrape.is_asleep not in (None, run.metrics_show_sleep):
            run.is_asleep = run.metrics_show_sleep = bool(scrape.is_asleep)
        before = run.baseline or Scrape()
        gain = scrape.since(before)
        for name, total in scrape.counters.items():
            is_known = name in run.counters
            run.counters[name] = run.counters[name] + gain.counters[name] if is_known else total
        if "preemptions" in run.counters:  # logs show only some of them
            run.scraped.add("preemptions")
            self._set_preemptions(round(run.counters["preemptions"]))
        run.scraped |= {name for name, total in scrape.totals().items() if total} - run.logged
        is_own = self.own_load.explains(gain)
        for name in gain.tokens.keys() - run.logged:
            total = getattr(self.requests, name) or 0
            setattr(self.requests, name, total if is_own else total + gain.tokens[name])
        for name in () if is_own else run.scraped & gain.histograms.keys():
            whole = self.scraped_histograms.setdefault(name, CoarseHistogram())
            whole.add(gain.histograms[name].coarse)
        if any(self.lateness.limits) and not is_own:
            self.lateness.add_scraped(gain, scrape, run.scraped)
        run.baseline = scrape.remembering(before)

    @property
    def logged_outcomes(self) -> Outcomes:
        """Every request that has ended, as the engine tells it."""
        outcomes = Outcomes(self.faults.of_requests)
        outcomes.add(FINISHED, self.requests.finished or 0)
        outcomes.add(EMBEDDED, self.requests.embeddings or 0)
        outcomes.add("server_error", self.logged_counts.get("also_failed", 0))
        # A logged preemption is among the errors, but its request goes on.
        outcomes.add("overloaded", -self.logged_counts.get("preemption_lines", 0))
        return outcomes

    @property
    def clients_outcomes(self) -> Outcomes:
        return self.ledger.of_clients(self.logged_outcomes)

    @property
    def shown_requests(self) -> Requests:
        return self.ledger.complete(self.requests, self.logged_outcomes)

    def _count_scraped_requests(self, of_this_run: int) -> None:
        self.run.scraped.add("finished")
        self._count_finished(max(0, of_this_run - self.run.ended))

    def _count_logged(self, **counts: int) -> None:
        for name, count in counts.items():
            self.logged_counts[name] = self.logged_counts.get(name, 0) + count

    def _set_preemptions(self, of_this_run: int) -> None:
        gained = max(0, of_this_run - self.run.preemptions)
        self.run.preemptions += gained
        self.preemptions = (self.preemptions or 0) + gained

    def _add_successes(self, successes: events.Successes) -> None:
        self._count_finished(successes.count)
        timed = len(successes.latencies.get("e2e", ()))
        self.progress += timed
        if timed < successes.count:
            self._count_logged(untimed=successes.count - timed)
        if self.own_load.is_behind(successes):
            return
        self._add_sums(successes)
        if self._judges_the_log:
            self.lateness.add_requests(successes)
        for name, values in successes.latencies.items():
            if values:
                self._add_latencies(name, values)

    def _finished(self, event: events.Finished) -> None:
        self._count_finished(0 if event.repeat else 1)
        # Without figures it is an access line, which a stream has at its start.
        self.progress += event.e2e is not None
        if event.e2e is None and not event.repeat:
            self._count_logged(untimed=1)
        if self.own_load.is_behind(event):
            return
        self._add_sums(event)
        if self._judges_the_log:
            self.lateness.add_request(event)
        for name in Latencies.__struct_fields__:
            if (seconds := getattr(event, name)) is not None:
                self._add_latencies(name, (seconds,))

    def _embedded(self, event: events.Embedded) -> None:
        self.progress += 1
        if not event.repeat:
            self.run.ended += 1
            self.requests.embeddings = (self.requests.embeddings or 0) + 1
        if self.own_load.is_behind(event):
            return
        if event.prompt_tokens is not None:
            self._add_tokens("prompt_tokens", event.prompt_tokens)
        if event.e2e is not None:
            self._add_latencies("e2e", (event.e2e,))
        if self._judges_the_log:
            self.lateness.add_request(event)

    @property
    def _judges_the_log(self) -> bool:
        """Whether there are limits, and the engine's metrics have not counted the same misses."""
        return any(self.lateness.limits) and "e2e" not in self.run.scraped

    def _add_sums(self, event: events.Finished | events.Successes) -> None:
        if event.prompt_tokens is not None:
            self._add_tokens("prompt_tokens", event.prompt_tokens)
        if event.output_tokens is not None:
            self._add_tokens("output_tokens", event.output_tokens)
        if event.cached_tokens is not None:
            self._count_logged(cached_tokens=event.cached_tokens)
        if event.delay:
            self._count_logged(delay=event.delay)

    def _count_finished(self, count: int) -> None:
        self.run.ended += count
        self.requests.finished = (self.requests.finished or 0) + count
        if self.faults.current is not None and self.phase == "ready":
            self.faults.settle()  # the engine has survived it

    def _add_tokens(self, name: str, count: int) -> None:
        if name not in self.run.scraped:
            self.run.logged.add(name)
            setattr(self.requests, name, (getattr(self.requests, name) or 0) + count)

    def _add_latencies(self, name: str, values: Sequence[float]) -> None:
        if name not in self.run.scraped:
            if name not in self.run.logged:
                self.run.logged.add(name)
                self.histograms.setdefault(name, Histogram())
            self.histograms[name].observe(*values)
