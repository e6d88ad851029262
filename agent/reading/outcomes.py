"""Counts of requests by how they ended."""

from collections.abc import Mapping

import msgspec

FINISHED, EMBEDDED, ABANDONED = "finished", "embeddings", "abandoned"
CANCELLED, INVALID = "cancelled", "invalid_request"
# The outcomes other than these are kinds of failure, such as "overloaded".
_NO_ENGINE_FAILURE = (FINISHED, EMBEDDED, ABANDONED, CANCELLED, INVALID)


class Outcomes(msgspec.Struct):
    """A count is negative where a request that was counted earlier is taken back."""

    counts: dict[str, int] = {}

    def __getitem__(self, outcome: str) -> int:
        return self.counts.get(outcome, 0)

    def __add__(self, other: "Outcomes") -> "Outcomes":
        return self._plus(other, 1)

    def __sub__(self, other: "Outcomes") -> "Outcomes":
        return self._plus(other, -1)

    def _plus(self, other: "Outcomes", sign: int) -> "Outcomes":
        result = Outcomes(self.counts.copy())
        for outcome, count in other.counts.items():
            result.add(outcome, sign * count)
        return result

    def add(self, outcome: str, count: int) -> None:
        if count:
            self.counts[outcome] = self[outcome] + count

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def successes(self) -> int:
        return self[FINISHED] + self[EMBEDDED]

    @property
    def failed(self) -> Mapping[str, int]:
        """Those that the engine failed or refused, by the kind of error."""
        return {k: n for k, n in self.counts.items() if n and k not in _NO_ENGINE_FAILURE}

    @property
    def failures(self) -> int:
        return sum(self.failed.values()) + self[ABANDONED]
