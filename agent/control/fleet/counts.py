"""What a model's workers did in a period. Counts add up over time and over workers."""

import operator
from typing import NamedTuple


class Counts(NamedTuple):
    """A count is spread evenly over the time between two reports, so it may be a fraction."""

    # These are the fields of a sidecar's `Usage`, in the same order.
    requests: float = 0.0
    failed: float = 0.0
    late: float = 0.0
    late_at_least: float = 0.0
    late_at_most: float = 0.0
    untimed: float = 0.0
    output_tokens: float = 0.0
    # Summed over workers.
    paid_seconds: float = 0.0
    served_seconds: float = 0.0
    usd: float = 0.0
    # The rest says what the counts above leave out, because it is unknown.
    uncounted_seconds: float = 0.0
    unpriced_seconds: float = 0.0
    unpriced_tokens: float = 0.0
    # Of workers that do not show their output tokens.
    tokenless_requests: float = 0.0
    tokenless_usd: float = 0.0

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(operator.add, self, other))

    def times(self, share: float) -> "Counts":
        return self if share == 1 else Counts._make([count * share for count in self])

    @property
    def bad(self) -> float:
        return min(self.requests, self.failed + self.late)


class Span(NamedTuple):
    """A time in which a worker of a model was expected to serve. An unknown model is ""."""

    model: str
    start: float
    end: float
    is_serving: bool
    counts: Counts = Counts()


class Totals(NamedTuple):
    """A model's counts in a period, with the figures that do not add up over workers."""

    counts: Counts = Counts()
    # The time in which any worker was expected to serve, and in which any did.
    watched_seconds: float = 0.0
    up_seconds: float = 0.0
    # The requests in the busiest five minutes.
    peak: float = 0.0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(
            self.counts.plus(other.counts),
            self.watched_seconds + other.watched_seconds,
            self.up_seconds + other.up_seconds,
            max(self.peak, other.peak),
        )
