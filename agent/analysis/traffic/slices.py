"""Keeps a short summary of each interval of traffic until a report takes it to the server."""

from collections import deque

from agent.analysis.traffic.interval import Interval
from agent.reading.outcomes import ABANDONED, Outcomes
from agent.schema.report import Receipt, Report
from agent.schema.slices import Slice

# The kinds of failure that too much load causes in a healthy engine.
_OF_OVERLOAD = ("overloaded", "timeout", "oom", ABANDONED)
# They cover the longest pause between two whole reports, also with the shortest intervals.
_MAX_UNSENT = 120
# The server stores one row for each report that has slices, so they are sent several at a time.
_WORTH_SENDING = 4
# The server would reject the whole report for a value that is out of bounds.
_LARGEST = 1e12


class Slicer:
    def __init__(self) -> None:
        self._unsent = deque[Slice](maxlen=_MAX_UNSENT)
        self._outcomes: Outcomes | None = None
        self._start: int | None = None
        self._intervals = 0

    def add(self, interval: Interval, outcomes: Outcomes, start: int) -> None:
        """Add an interval of the engine's start number `start`. `outcomes` are totals.

        Failures are taken from the totals, since no interval holds those of a crash.
        """
        if self._outcomes is None:
            gain = Outcomes({**interval.failed, ABANDONED: interval.abandoned or 0})
        else:
            gain = outcomes - self._outcomes
        if start != self._start:
            self._unsent.clear()  # the server would take them for the new set-up's
        self._outcomes, self._start = outcomes, start
        self._intervals += 1
        if not (interval.arrivals or interval.requests or interval.latency or gain.failures > 0):
            return
        made = _slice_of(interval, gain)
        counts = (made.arrivals, made.successes or 0, made.failed, made.rejected, made.timed)
        if max(counts) < _LARGEST:
            self._unsent.append(made)

    def take_for(self, report: Report, receipt: Receipt | None) -> list[Slice]:
        """Return the slices that go in this report. `receipt` is the server's latest."""
        if receipt and receipt.whole_after is not None:
            # In a large fleet, only the reports that have histograms are sure to be posted whole.
            is_due = report.has_histograms is not False
        else:
            is_due = self._intervals >= _WORTH_SENDING or report.status.phase != "ready"
        if not (is_due or report.goodbye):
            return []
        taken = list(self._unsent)
        self._unsent.clear()
        self._intervals = 0
        return taken


def _slice_of(interval: Interval, gain: Outcomes) -> Slice:
    rejected = max(0, sum(gain[kind] for kind in _OF_OVERLOAD))
    is_counted = interval.finished is not None or interval.embeddings > 0
    made = Slice(
        end=round(interval.began + interval.seconds, 2),
        seconds=round(interval.seconds, 2),
        arrivals=interval.arrivals,
        successes=interval.successes if is_counted else None,
        failed=max(0, gain.failures - rejected),
        rejected=rejected,
    )
    if interval.busy.sum:
        made.batch = _rounded(interval.running.sum / interval.busy.sum)
    if (e2e := interval.mean_latency("e2e")) is None:
        return made
    made.timed = interval.latency["e2e"].count
    wait = interval.mean_latency("queue")
    made.service = _rounded(e2e - (wait or 0))
    if wait is None and interval.waiting.count:
        wait = interval.waiting.sum / made.timed  # Little's law
    made.wait = _rounded(wait)
    made.prefill = _rounded(interval.prefill_time.value)
    made.prompt_tokens = _rounded(interval.prompt_length.value)
    made.output_tokens = _rounded(interval.output_length.value)
    made.cache_hit_ratio = _rounded(interval.cache_hit_ratio)
    return made


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and 0 <= value < _LARGEST else None
