"""What must be changed in the log's count of requests to make it the clients' own."""

import msgspec

from agent.reading.inputs import Witnessed
from agent.reading.outcomes import ABANDONED, CANCELLED, FINISHED, INVALID, Outcomes
from agent.schema.status import Requests


class Ledger(msgspec.Struct):
    """Part of the checkpoint."""

    corrections: Outcomes = msgspec.field(default_factory=Outcomes)
    own: Outcomes = msgspec.field(default_factory=Outcomes)
    witnessed: Witnessed = msgspec.field(default_factory=Witnessed)
    # A total falls when a request is taken back, which a Prometheus counter must not.
    most_arrivals: int = 0

    def recount(self, logged: str | None, true: str | None, count: int) -> None:
        if logged:
            self.corrections.add(logged, -count)
        if true:
            self.corrections.add(true, count)

    def of_everyone(self, logged: Outcomes) -> Outcomes:
        outcomes = logged + self.corrections
        outcomes.add(FINISHED, -self.witnessed.open_streams)
        return outcomes

    def of_clients(self, logged: Outcomes) -> Outcomes:
        return self.of_everyone(logged) - self.own

    def complete(self, requests: Requests, logged: Outcomes) -> Requests:
        """The totals of the log, corrected and with every outcome."""
        clients = self.of_clients(logged)
        shown = msgspec.structs.replace(requests, open=self.witnessed.open)
        if self.witnessed.sees_departures or clients[ABANDONED]:
            shown.abandoned = clients[ABANDONED]
        if requests.finished is None and requests.embeddings is None:
            return shown
        if requests.finished is not None:
            shown.finished = max(0, self.of_everyone(logged)[FINISHED])
        shown.arrivals = max(0, clients.total + (shown.open or 0))
        shown.failed = max(0, sum(clients.failed.values()))
        shown.cancelled = max(0, clients[CANCELLED])
        shown.invalid = max(0, clients[INVALID])
        return shown
