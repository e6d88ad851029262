"""The one histogram: exponential buckets that merge by addition."""

from math import ceil, log2
from typing import Annotated

import msgspec

# Bucket i holds the values in (2^((i-1)/32), 2^(i/32)], so its middle is within 1.1% of each.
BUCKETS_PER_DOUBLING = 32
_ZERO_BUCKET = -30 * BUCKETS_PER_DOUBLING  # a nanosecond or less
_SMALLEST = 2.0**-30
# Bounded so that whatever decodes also fits a database column.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Latency(msgspec.Struct, omit_defaults=True):
    count: int
    sum: float
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    # From a scraped histogram, whose buckets are the engine's and may be wide.
    approximate: bool = False
    # In what version 0.1.0 measured: it includes a wait that was estimated from a queue's length.
    estimated: bool = False


class Histogram(msgspec.Struct):
    buckets: dict[int, Count] = {}
    sum: float = 0.0

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def observe(self, *values: float) -> None:
        buckets, total = self.buckets, self.sum
        for seconds in values:
            index = (
                ceil(log2(seconds) * BUCKETS_PER_DOUBLING) if seconds > _SMALLEST else _ZERO_BUCKET
            )
            buckets[index] = buckets.get(index, 0) + 1
            total += seconds
        self.sum = total

    def copy(self) -> "Histogram":
        return Histogram(self.buckets.copy(), self.sum)

    def add(self, other: "Histogram") -> None:
        buckets = self.buckets
        for index, count in other.buckets.items():
            buckets[index] = buckets.get(index, 0) + count
        self.sum += other.sum

    def since(self, before: "Histogram | None") -> "Histogram":
        if before is None:
            return self.copy()
        gains = ((index, n - before.buckets.get(index, 0)) for index, n in self.buckets.items())
        return Histogram({index: n for index, n in gains if n > 0}, max(0.0, self.sum - before.sum))

    def shifted(self, seconds: float) -> "Histogram":
        """With so much added to every value."""
        later = Histogram(sum=self.sum + seconds * self.count)
        for index, count in self.buckets.items():
            moved = bucket_of(_middle(index) + seconds)
            later.buckets[moved] = later.buckets.get(moved, 0) + count
        return later

    def count_above(self, seconds: float) -> int:
        last = bucket_of(seconds)
        return sum(count for index, count in self.buckets.items() if index > last)

    def percentile(self, rank: int) -> float:
        return self._ranked(ceil(self.count * rank / 100))

    def count_up_to(self, power_of_two: int) -> int:
        last = power_of_two * BUCKETS_PER_DOUBLING
        return sum(count for index, count in self.buckets.items() if index <= last)

    def summary(self) -> Latency | None:
        count = self.count
        if not count:
            return None
        p50, p90, p95, p99 = (self._ranked(ceil(count * p / 100)) for p in (50, 90, 95, 99))
        return Latency(count, round(self.sum, 9), round(self.sum / count, 9), p50, p90, p95, p99)

    def _ranked(self, rank: int) -> float:
        for index in sorted(self.buckets):
            rank -= self.buckets[index]
            if rank <= 0:
                break
        return float(f"{_middle(index):.5g}")


def bucket_of(seconds: float) -> int:
    return ceil(log2(seconds) * BUCKETS_PER_DOUBLING) if seconds > _SMALLEST else _ZERO_BUCKET


def _middle(index: int) -> float:
    return 0.0 if index == _ZERO_BUCKET else 2 ** ((index - 0.5) / BUCKETS_PER_DOUBLING)
