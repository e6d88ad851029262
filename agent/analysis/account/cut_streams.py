"""Counts as failed the streams that were under way when their engine ended.

An engine that is killed logs nothing about them, and may have logged their 200 as a success.
"""

from typing import NamedTuple

from agent.reading.engine_state import EngineState
from agent.reading.inputs import Recounted
from agent.reading.outcomes import ABANDONED, FINISHED

# The closes of a dead engine's connections may be announced over this long.
_CLOSING = 1.0


class _Sample(NamedTuple):
    time: float
    streams: int
    # The requests that the engine had said were over, and those of them that had failed.
    ended: int
    failed: int


class CutStreams:
    def __init__(self, state: EngineState, notice: float) -> None:
        """An engine's end is noticed within `notice` seconds."""
        self._state = state
        self._notice = notice
        self._start = state.starts
        self._last: _Sample | None = None
        # The streams that are logged as successes, and that the engine's counter has not confirmed.
        self._unconfirmed = 0

    def update(self, streams: int, now: float, *, is_refusing: bool) -> None:
        """`streams` is the number of connections on which tokens are flowing."""
        state, last = self._state, self._last
        is_up = state.phase == "ready" and state.starts == self._start and not is_refusing
        self._start = state.starts
        if is_up:
            self._unconfirmed = state.ledger.witnessed.open_streams
        if not (streams or last):
            return
        sample = self._sample(streams, now)
        if streams:
            if last is None or now - last.time > _CLOSING or _cut(last, sample) <= streams:
                self._last = sample
        elif last and now - last.time > self._notice:
            self._last = None
        elif last and not is_up:
            self._last = None
            self._count(last, sample)

    def _sample(self, streams: int, now: float) -> _Sample:
        outcomes = self._state.clients_outcomes
        ended = outcomes.total - outcomes[ABANDONED]
        return _Sample(now, streams, ended, sum(outcomes.failed.values()))

    def _count(self, last: _Sample, now: _Sample) -> None:
        state = self._state
        if not self._unconfirmed:
            state.apply(Recounted(None, "server_error", max(0, _cut(last, now))))
        elif state.phase != "stopped":  # an orderly stop lets them end, and only hides the counter
            cut = min(last.streams, self._unconfirmed) - (now.failed - last.failed)
            state.apply(Recounted(FINISHED, "server_error", max(0, cut)))


def _cut(before: _Sample, after: _Sample) -> int:
    """Return how many of the earlier streams the engine has not accounted for."""
    return before.streams - max(0, after.ended - before.ended)
