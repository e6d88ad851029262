"""How much a client may send."""

import time

from agent.schema.report import MAX_LABEL_KEY, MAX_LABEL_VALUE, MAX_LABELS, Report

MAX_BODY = 8 * 1024 * 1024
MAX_REPORT = 1024 * 1024
MAX_CHANGES = 64 * 1024
MAX_REPORTS = 1000
BODY_SECONDS = 30.0
WRONG_TOKENS_PER_SECOND = 10.0
_BURST_SECONDS = 5
_MAX_CLIENTS = 100_000


class RateLimit:
    """A token bucket for each client. Each replica keeps its own."""

    def __init__(self, per_second: float) -> None:
        self._cost = 1 / per_second
        self._paid_until: dict[str, float] = {}

    def is_exceeded(self, client: str) -> bool:
        return self._paid_until.get(client, 0) > time.monotonic() + _BURST_SECONDS

    def count(self, client: str) -> None:
        if len(self._paid_until) > _MAX_CLIENTS:
            self._paid_until.clear()
        earlier = self._paid_until.get(client, 0)
        self._paid_until[client] = max(earlier, time.monotonic()) + self._cost


def check(report: Report) -> None:
    """Raises ValueError for what would burden every view of the fleet."""
    labels = report.status.labels
    if len(labels) > MAX_LABELS or any(
        len(key) > MAX_LABEL_KEY or len(value) > MAX_LABEL_VALUE for key, value in labels.items()
    ):
        raise ValueError(
            f"A report may have at most {MAX_LABELS} labels, with keys of "
            f"{MAX_LABEL_KEY} characters and values of {MAX_LABEL_VALUE}"
        )
