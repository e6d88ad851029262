"""Leaves out of reports what the server has already: a calibration's runs, and histograms.

Each receipt says afresh which runs the server has, so one that has lost them is sent them again.
Histograms are cumulative, and are sent about once a minute. A busy server names the time.
"""

import zlib

import msgspec
from msgspec.structs import astuple, replace

from agent.schema.report import Receipt, Report

# Histograms run from a sidecar's first start, so a few more requests move no percentile.
_WORTH_SENDING = 1.01
_LONGEST_PAUSE = 90.0
# The minute of a report, and the number of latencies in its histograms.
HistogramMark = tuple[int, float]


def checksum_of(runs: object) -> int:
    return zlib.crc32(msgspec.json.encode(runs))


def mark_of(report: Report) -> HistogramMark:
    count = sum(each.count for each in astuple(report.status.latency) if each)
    return int(report.time // 60), count if 0 <= count < 1e15 else 0


def are_histograms_due(mark: HistogramMark, last: HistogramMark | None) -> bool:
    if last is None:
        return True
    minute, count = mark
    last_minute, last_count = last
    return minute != last_minute or not last_count <= count <= _WORTH_SENDING * last_count


class Abridger:
    def __init__(self) -> None:
        self._sent: HistogramMark | None = None
        self._sent_time = 0.0

    def abridge(self, report: Report, receipt: Receipt | None) -> Report:
        """Return the report to send. `receipt` is the server's latest."""
        if receipt is None or receipt.stored_runs is None or report.goodbye:
            self._sent_time = report.time
            return report
        calibration = report.status.calibration
        stored = receipt.stored_runs.get(report.worker)
        if calibration and stored == checksum_of(calibration.runs):
            status = replace(report.status, calibration=replace(calibration, runs=[]))
            report = replace(report, status=status, omitted_runs=stored)
        mark = mark_of(report)
        if receipt.whole_after is None:
            is_due = are_histograms_due(mark, self._sent)
        else:
            is_overdue = not 0 <= report.time - self._sent_time < _LONGEST_PAUSE
            is_due = is_overdue or self._sent_time < receipt.whole_after <= report.time
        if is_due:
            self._sent = mark
            self._sent_time = report.time
            return replace(report, has_histograms=True)
        return replace(report, histograms={}, scraped_histograms={}, has_histograms=False)
