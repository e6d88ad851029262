"""Reports that the control server has not confirmed."""

import msgspec

from agent.core.report import Report

MOST_REPORTS = 256
_MOST_INCIDENTS = 50


class Outbox:
    def __init__(self, reports: dict[int, bytes]) -> None:
        # By sequence, oldest first.
        self.reports = reports

    def add(self, report: Report) -> None:
        self.reports[report.sequence] = msgspec.json.encode(report)
        if len(self.reports) > MOST_REPORTS:
            self._thin()

    def confirm(self, through: int) -> None:
        self.reports = {number: body for number, body in self.reports.items() if number > through}

    def _thin(self) -> None:
        """Drops every other old report. Totals are cumulative; incidents move to the next one."""
        older = list(self.reports)[: MOST_REPORTS // 2]
        for dropped, kept in zip(older[::2], older[1::2], strict=True):
            carried = msgspec.json.decode(self.reports.pop(dropped), type=Report).incidents
            if carried:
                report = msgspec.json.decode(self.reports[kept], type=Report)
                merged = {each.number: each for each in (*carried, *report.incidents)}
                report.incidents = list(merged.values())[-_MOST_INCIDENTS:]
                self.reports[kept] = msgspec.json.encode(report)
