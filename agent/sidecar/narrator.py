"""The sidecar's own log: each change is said once."""

from collections.abc import Callable

from agent.core.status import LiveStatus
from agent.core.wording import describe_sustained


class Narrator:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said: dict[str, object] = {}
        self._warnings: list[str] = []

    def tell(self, status: LiveStatus, *, settled: bool) -> None:
        """`settled` is false while the verdict waits for the log's history or a first probe."""
        for warning in status.warnings:
            if warning not in self._warnings:
                self._say(warning)
        self._warnings = status.warnings
        if not settled:
            return
        health, failure, result = status.health, status.failure, status.calibration
        # Progress and waiting times change the reason often, and are no news.
        news = (health.state, health.reason if health.state == "unknown" else status.startup.stage)
        if self._is_new("health", (news, failure and failure.message)):
            hint = f" Try: {failure.hint}" if failure else ""
            if health.reason not in status.warnings:
                self._say(f"{health.state}: {str(health.reason).rstrip('.')}.{hint}")
        note = status.calibration_note
        if health.state == "ok" and self._is_new("note", note) and note:
            self._say(f"not calibrated: {note.rstrip('.')}.")
        if result and result.sustained and not result.stale and self._is_new("result", result.time):
            self._say(f"sustains {describe_sustained(result)}.")

    def _is_new(self, topic: str, value: object) -> bool:
        is_new = self._said.get(topic) != value
        self._said[topic] = value
        return is_new
