"""Counts the clients that left without a token, and takes back what the log says of them.

An engine may log such a request as cancelled, as failed, as a success, or not at all. No line names
the connection, so the two are matched by time. A busy engine can take longer than that to get to
the request, and its success is then known by the fact that no client got anything.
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
_LINE_KEPT = 2 * (_LINE_BEFORE + _LINE_AFTER)
# How far apart they may be when the line is a success that no client got.
_FURTHEST = 60.0
# A backlog of the log can show any number of successes at once.
_MOST_UNRECEIVED = 1000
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
        # The times of departures without a line, and of successes that no client got.
        self._without_line = deque[float]()
        self._unreceived = deque[float]()
        self._output_at = float("-inf")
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
        if news.has_output:
            self._output_at = now
        yield from self._match(now)
        self._forget_old_lines(now)
        yield from self._take_back_unreceived(now)

    def _forget_old_lines(self, now: float) -> None:
        while self._lines and self._lines[0][0] < now - _LINE_KEPT:
            seen, logged = self._lines.popleft()
            if self._output_at < seen - _LINE_BEFORE and not self._logs_streams_at_start:
                self._unreceived += [seen] * min(logged[FINISHED], _MOST_UNRECEIVED)

    def _take_back_unreceived(self, now: float) -> Iterator[Recounted]:
        for times in (self._without_line, self._unreceived):
            while times and times[0] < now - _FURTHEST:
                times.popleft()
        while self._without_line and self._unreceived:
            self._without_line.popleft()
            self._unreceived.popleft()
            self.successes_taken_back += 1
            yield Recounted(FINISHED, None)

    def _match(self, now: float) -> Iterator[Recounted]:
        """A less likely line is taken only when there has been time for a likelier one."""
        for _ in range(len(self._unmatched)):
            request = self._unmatched.popleft()
            is_due = now - request.time >= _LINE_AFTER
            wanted = [each for each in request.outcomes if is_due or each in _IF_SILENT]
            outcome = self._take_line(wanted, request.time)
            if outcome is None and not is_due:
                self._unmatched.append(request)
            elif outcome is None:
                if request.true is None:
                    self._without_line.append(request.time)
            elif outcome not in (NEVER_RAN, request.true):
                self.successes_taken_back += outcome == FINISHED
                yield Recounted(outcome, request.true)

    def _take_line(self, outcomes: list[str], time: float) -> str | None:
        for outcome in outcomes:
            for seen, logged in self._lines:
                if seen >= time - _LINE_BEFORE and logged[outcome] > 0:
                    logged.add(outcome, -1)
                    return outcome
        return None
