"""A report's load curve and histograms, which are decoded and stored only when that is due."""

import zlib
from collections.abc import Iterator

import msgspec
from msgspec.structs import astuple, replace
from sqlalchemy import Table

from agent.control.fleet.bounds import bounded
from agent.control.fleet.digest import Digest
from agent.control.ingest.decoding import part
from agent.control.storage.database import as_json
from agent.control.storage.histograms import densely
from agent.control.storage.schema import curves, histograms
from agent.schema.calibration import Run
from agent.schema.capacity import PerformanceModel
from agent.schema.histogram import CoarseHistogram, Histogram
from agent.schema.report import Report
from agent.schema.status import LiveStatus

# Histograms run from a sidecar's first start, so a few more requests move no percentile.
_WORTH_STORING = 1.01


def changed_rows(
    report: Report, digest: Digest, shown: Digest | None
) -> Iterator[tuple[Table, dict[str, str]]]:
    """Notes in `digest` what is then stored. `shown` is the last one, if of the same epoch."""
    last, key = shown or Digest(), {"worker": report.worker}
    if calibration := report.status.calibration:
        digest.curve = zlib.crc32(msgspec.json.encode((calibration.runs, calibration.performance)))
        if digest.curve != last.curve:
            # It is stored with the status as it came, so it is checked whenever it changes.
            if msgspec.json.encode(calibration.performance) != b"null":
                part(calibration.performance, "status.calibration.performance", PerformanceModel)
            runs = part(calibration.runs, "status.calibration.runs", list[Run])
            yield curves, key | {"runs": as_json(runs)}
    count = bounded(sum(each.count for each in astuple(report.status.latency) if each)) or 0
    minute, digest.histograms = int(report.time // 60), last.histograms
    stored_minute, stored_count = last.histograms or (None, 0)
    if minute != stored_minute or not stored_count <= count < _WORTH_STORING * stored_count:
        digest.histograms = (minute, count)
        logged = part(report.histograms, "histograms", dict[str, Histogram])
        scraped = part(report.scraped_histograms, "scraped_histograms", dict[str, CoarseHistogram])
        yield histograms, key | {"logged": as_json(densely(logged)), "scraped": as_json(scraped)}


def without_curve(status: LiveStatus) -> LiveStatus:
    if status.calibration is None:
        return status
    return replace(status, calibration=replace(status.calibration, runs=[]))
