"""Checks the successes in a log against the engine's own counter.

The access line of a stream says 200 before its first token. The stream has succeeded only when the
counter says so. If it is no longer open and the counter never did, its client cancelled it.
"""

from collections import deque
from typing import NamedTuple

_LONGEST_TURN = 4.0


class _Totals(NamedTuple):
    time: float
    logged: int
    confirmed: int


class StreamCheck:
    def __init__(self, lag: float) -> None:
        """The metrics show a request's start and its end within `lag` seconds."""
        self._lag = lag
        self._logged = self._confirmed = 0
        # The streams that have been found to be cancelled, less the counter's surplus.
        self._settled = 0
        self._past = deque[_Totals]()
        self._has_counter = False

    @property
    def unconfirmed(self) -> int:
        balance = self._logged - self._confirmed - self._settled
        return max(0, balance) if self._has_counter else 0

    def add_logged(self, count: int) -> None:
        self._logged += count

    def take_back(self, count: int) -> None:
        """These are known to have had another outcome."""
        self._settled += count

    def confirm(self, count: int, *, has_moved: bool) -> None:
        """Metrics that have never moved may not be those of the process that serves."""
        self._confirmed += count
        self._has_counter |= has_moved or count > 0

    def take_cancelled(self, still_open: int, now: float) -> int:
        past = self._past
        if past and now - past[-1].time > _LONGEST_TURN:
            past.clear()  # the sidecar was suspended, so its latest scrape is old
        if not past or now - past[-1].time >= 1:
            past.append(_Totals(now, self._logged, self._confirmed))
        while len(past) > 1 and now - past[1].time >= self._lag:
            past.popleft()
        then = past[0]
        if now - then.time < self._lag or not self._has_counter:
            return 0
        # The counter counts each choice of a request, and each prompt of a batch.
        self._settled = min(self._settled, self._logged - then.confirmed)
        logged = min(then.logged, self._logged)
        cancelled = max(0, logged - self._confirmed - self._settled - still_open)
        self._settled += cancelled
        return cancelled
