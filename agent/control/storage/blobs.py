"""A report's load curve and histograms, which are decoded and stored only when that is due."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace
from sqlalchemy import Table

from agent.control.fleet.digest import Digest
from agent.control.ingest.decoding import part
from agent.control.storage.database import as_json
from agent.control.storage.histograms import densely
from agent.control.storage.schema import curves, histograms
from agent.schema.abridging import are_histograms_due, checksum_of, mark_of
from agent.schema.calibration import Run
from agent.schema.histogram import CoarseHistogram, Histogram
from agent.schema.report import Report

_MINUTES_IF_BUSY = 3


def changed_rows(
    report: Report, digest: Digest, shown: Digest | None, *, is_busy: bool
) -> Iterator[tuple[Table, dict[str, str]]]:
    """Notes in `digest` what is then stored. `shown` is the last one, if of the same epoch."""
    last, key = shown or Digest(), {"worker": report.worker}
    if calibration := report.status.calibration:
        is_omitted = report.omitted_runs is not None
        if is_omitted and report.omitted_runs == last.curve:
            digest.curve = last.curve
        else:
            # Omitted runs that are not the stored ones leave an empty curve until they are sent.
            digest.curve = checksum_of(calibration.runs)
        if digest.curve != last.curve:
            runs = part(calibration.runs, "status.calibration.runs", list[Run])
            yield curves, key | {"runs": as_json(runs)}
    digest.histograms = last.histograms
    if report.has_histograms is False:
        return
    mark = mark_of(report)
    # A large fleet's histograms are added up only every few minutes, and they are cumulative.
    if is_busy and last.histograms and 0 <= mark[0] - last.histograms[0] < _MINUTES_IF_BUSY:
        return
    if report.has_histograms or are_histograms_due(mark, last.histograms):
        digest.histograms = mark
        logged = part(report.histograms, "histograms", dict[str, Histogram])
        scraped = part(report.scraped_histograms, "scraped_histograms", dict[str, CoarseHistogram])
        yield histograms, key | {"logged": as_json(densely(logged)), "scraped": as_json(scraped)}


def stored_status(report: Report, as_sent: msgspec.Raw | None) -> str:
    """Return the status as JSON, without the runs, which are stored apart."""
    status = report.status
    if status.calibration and msgspec.json.encode(status.calibration.runs) != b"[]":
        return as_json(replace(status, calibration=replace(status.calibration, runs=[])))
    return str(as_sent, "utf-8") if as_sent else as_json(status)
