"""Finds how long each request waited before an engine's own timers began.

The log gives the time that a request ran, and its connection gives the time from its last byte to
the last byte of its reply. The difference is its wait.
"""

from collections import deque
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

from agent.analysis.connections.exchange import Exchange
from parsers.events import Embedded, Finished, Successes

# The kernel counts these times in ticks of up to 10 ms.
_TICK = 0.01
# How far apart a request's line and the end of its reply may be seen.
_SAME_MOMENT = 0.6
# A kept connection shows that its request has ended when the server closes it, 5 s later.
_PATIENCE = 7.0


class Timed(NamedTuple):
    """A request's times without its wait."""

    e2e: float
    ttft: float | None
    wait: float = 0.0
    tpot: float | None = None
    # The part of the wait that the log shows.
    delay: float = 0.0


class _Logged(NamedTuple):
    timed: Timed
    # Its line was written between these two readings.
    after: float
    before: float


class WaitMatcher:
    def __init__(self) -> None:
        self._logged = deque[_Logged]()
        self._ended: list[Exchange] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._logged)

    def add_success(self, event: Finished | Successes | Embedded, after: float, now: float) -> None:
        self._logged += (_Logged(timed, after, now) for timed in _times_in(event))

    def match(self, ended: list[Exchange], now: float) -> Iterator[Timed]:
        oldest = now - 2 * _PATIENCE
        self._ended = [each for each in (*self._ended, *ended) if _latest_end(each) > oldest]
        self._ended.sort(key=_latest_end)
        for _ in range(len(self._logged)):
            logged = self._logged.popleft()
            wait = self._take_wait(logged)
            if wait is not None:
                yield logged.timed._replace(wait=wait)
            elif now - logged.before < _PATIENCE:
                self._logged.append(logged)
            else:  # it began and ended between two readings of a kept connection
                yield logged.timed

    def _take_wait(self, logged: _Logged) -> float | None:
        for exchange in self._ended:
            end = exchange.last_output or 0
            # If the next request came before the line was read, the end of the reply was missed.
            if exchange.followed is not None and exchange.followed < logged.before:
                end = max(end, exchange.followed)
            wait = end - exchange.arrived - logged.timed.e2e
            is_near = logged.after - _SAME_MOMENT <= end <= logged.before + _SAME_MOMENT
            if is_near and wait > -_TICK:
                self._ended.remove(exchange)
                return max(0.0, wait)
        return None


def _latest_end(exchange: Exchange) -> float:
    return exchange.followed or exchange.last_output or 0


def _times_in(event: Finished | Successes | Embedded) -> Iterator[Timed]:
    if isinstance(event, Successes):
        e2e, ttft, tpot = (event.latencies.get(name, ()) for name in ("e2e", "ttft", "tpot"))
        # A reply of one token has no time per token, and then the others cannot be matched.
        per_token = tpot if len(tpot) == len(e2e) else repeat(None)
        delay = event.delay / 1e6 / (event.count or 1)
        yield from map(Timed, e2e, ttft, repeat(0.0), per_token, repeat(delay))
    elif isinstance(event, Finished) and event.e2e is not None:
        yield Timed(event.e2e, event.ttft, tpot=event.tpot, delay=event.delay / 1e6)
    elif event.e2e is not None:
        yield Timed(event.e2e, None)
