"""Counts the clients that left without a token, and takes back what the log says of them.

An engine may log such a request as cancelled, as failed, as a success, or not at all. No line names
the connection, so the two are matched by time.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from agent.analysis.connections.exchange import Exchange
from agent.analysis.connections.tracker import News
from agent.reading.inputs import Recounted
from agent.reading.outcomes import ABANDONED, CANCELLED, EMBEDDED, FINISHED, INVALID, Outcomes

# How far apart a request's line and the end of its connection may be seen.
_LINE_BEFORE = 2.0
_LINE_AFTER = 1.0
# Cancelled before it ran. Such a line is an abandoned request's or a probe's.
NEVER_RAN = "never_ran"
# The likeliest first. The second list applies only if the engine tried to answer.
_IF_SILENT = (NEVER_RAN, CANCELLED)
_IF_ANSWERED = (*_IF_SILENT, "server_error", "timeout", FINISHED, EMBEDDED, INVALID)
_IF_CUT_OFF = (CANCELLED, FINISHED)


@dataclass
class _Unmatched:
    time: float
    outcomes: tuple[str, ...]
    # What the log's outcome becomes. An abandoned request has been counted already.
    true: str | None = None


class Departures:
    def __init__(self, untimed: int) -> None:
        self._lines = deque[tuple[float, Outcomes]]()
        self._unmatched = deque[_Unmatched]()
        # Successes that are only a stream's 200, and have not been taken back.
        self._untimed = untimed
        self._logs_streams_at_start = untimed > 0
        self.successes_taken_back = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._unmatched)

    def add_lines(self, logged: Outcomes, untimed: int, now: float) -> None:
        self._untimed = max(0, self._untimed + untimed)
        self._logs_streams_at_start |= untimed > 0
        if any(logged.counts.values()):
            self._lines.append((now, logged))
        while self._lines and self._lines[0][0] < now - 2 * (_LINE_BEFORE + _LINE_AFTER):
            self._lines.popleft()

    def count_open_streams(self, waiting: list[Exchange]) -> int:
        return min(self._untimed, sum(each.reply_size > 0 for each in waiting))

    def update(self, news: News, now: float) -> Iterator[Recounted]:
        for exchange in news.abandoned:
            if exchange.is_own:
                continue
            yield Recounted(None, ABANDONED)
            if exchange.reply_size and self._untimed:
                self._untimed -= 1
                yield Recounted(FINISHED, None)
        for exchange in news.dropped:
            may_be_any = exchange.was_answered_late
            if exchange.reply_size:
                may_be_any = not self._logs_streams_at_start
            self._unmatched.append(_Unmatched(now, _IF_ANSWERED if may_be_any else _IF_SILENT))
        self._unmatched += [_Unmatched(now, _IF_CUT_OFF, CANCELLED)] * news.cut_off
        yield from self._match(now)

    def _match(self, now: float) -> Iterator[Recounted]:
        """A less likely line is taken only when there has been time for a likelier one."""
        for _ in range(len(self._unmatched)):
            request = self._unmatched.popleft()
            is_due = now - request.time >= _LINE_AFTER
            wanted = [each for each in request.outcomes if is_due or each in _IF_SILENT]
            outcome = self._take_line(wanted, request.time)
            if outcome is None and not is_due:
                self._unmatched.append(request)
            elif outcome not in (None, NEVER_RAN, request.true):
                self.successes_taken_back += outcome == FINISHED
                yield Recounted(outcome, request.true)

    def _take_line(self, outcomes: list[str], time: float) -> str | None:
        for outcome in outcomes:
            for seen, logged in self._lines:
                if seen >= time - _LINE_BEFORE and logged[outcome] > 0:
                    logged.add(outcome, -1)
                    return outcome
        return None
