"""The report as CSV, with a row for each model."""

from collections import Counter

from msgspec.structs import asdict

from agent.control.reports.records import ModelReport, PeriodReport
from agent.render.spreadsheet import csv_of
from agent.render.units import rfc3339

_RANGE = ("good_ratio_low", "good_ratio_high")
_FIGURES = [
    name for name in ModelReport.__struct_fields__ if name not in ("good_ratio_range", "notes")
]
_COLUMNS = (*_FIGURES, *_RANGE, "objective", "incidents", "from", "to", "notes")


def as_csv(report: PeriodReport) -> str:
    incidents = Counter(name for incident in report.incidents for name in incident.models or [""])
    period = {"from": rfc3339(report.start), "to": rfc3339(report.end)}
    rows = []
    for model in report.models:
        row = asdict(model) | period
        row |= zip(_RANGE, row.pop("good_ratio_range") or (), strict=False)
        row["objective"] = report.objective
        row["incidents"] = incidents[model.model or ""]
        row["notes"] = " ".join((*model.notes, *report.notes))
        rows.append(row)
    return csv_of(_COLUMNS, rows)
