"""Makes the report on a period from the stored counts and episodes."""

from collections.abc import Iterator

from sqlalchemy import Connection

from agent.control.fleet.counts import Counts, Totals
from agent.control.fleet.views import natural_key
from agent.control.incidents import listing
from agent.control.reports.records import ModelReport, PeriodReport
from agent.control.storage import rollups, totals
from agent.control.storage.counts import PEAK_SECONDS
from agent.render.units import duration, number, percent, timestamp

# If more of the requests than this were not timed, the share of good ones is unknown.
_MOST_UNTIMED = 0.1
# Less than this share of a total is not worth a note.
_NEGLIGIBLE = 0.001
_DIGITS = 6
# Reading and grouping episodes is most of the work, and it competes with sidecars' reports.
_EPISODES = 5000


def report_of(
    connection: Connection,
    start: float,
    end: float,
    now: float,
    objective: float,
    model: str | None = None,
) -> PeriodReport:
    counted = totals.between(connection, start, end, now, model)
    models = {
        name: model_report(name or None, own, end - start, objective)
        for name, own in counted.items()
    }
    first, notes = totals.first_time(connection), []
    is_partial = first is None or first > start
    if is_partial:
        notes.append(_before_the_counts(first, end))
        for name in rollups.models_between(connection, start, min(end, first or end)):
            if model in (None, name):
                models.setdefault(name, ModelReport(model=name))
    incidents, omitted = listing.between(connection, start, end, now, model=model, limit=_EPISODES)
    return PeriodReport(
        start=start,
        end=end,
        time=now,
        objective=objective,
        model=model,
        counted_from=first if is_partial else None,
        notes=notes,
        models=[models[name] for name in sorted(models, key=natural_key)],
        incidents=incidents,
        incidents_omitted=omitted,
    )


def model_report(name: str | None, whole: Totals, seconds: float, objective: float) -> ModelReport:
    """Return a model's figures, for a period that is `seconds` long."""
    counts = whole.counts
    report = ModelReport(
        model=name,
        availability=round(whole.up_seconds / whole.watched_seconds, _DIGITS),
        watched_seconds=round(whole.watched_seconds, 1),
        served_seconds=round(counts.served_seconds, 1),
        paid_seconds=round(counts.paid_seconds, 1),
        notes=list(_notes(counts)),
    )
    if counts.requests or (counts.paid_seconds and not counts.uncounted_seconds):
        _add_requests(report, counts, objective)
        busiest = min(PEAK_SECONDS, max(1.0, seconds))
        report.peak_requests_per_second = round(whole.peak / busiest, _DIGITS)
    if counts.output_tokens or (report.requests is not None and not counts.tokenless_requests):
        report.output_tokens = round(counts.output_tokens)
    if _is_some(counts.paid_seconds - counts.unpriced_seconds, counts.paid_seconds):
        report.usd = round(counts.usd, _DIGITS)
        if (tokens := counts.output_tokens - counts.unpriced_tokens) >= 1:
            usd = max(0.0, counts.usd - counts.tokenless_usd)
            report.usd_per_million_tokens = round(usd / tokens * 1e6, _DIGITS)
    return report


def _add_requests(report: ModelReport, counts: Counts, objective: float) -> None:
    def good(late: float) -> float:
        return round(max(0.0, 1 - (counts.failed + late) / counts.requests), _DIGITS)

    report.requests = round(counts.requests)
    report.failed_requests = round(counts.failed)
    if not report.requests:
        report.late_requests = 0
        return
    lowest, highest = good(counts.late_at_most + counts.untimed), good(counts.late_at_least)
    if lowest != highest:
        report.good_ratio_range = lowest, highest
    if lowest >= objective or highest < objective:
        report.objective_met = lowest >= objective
    if counts.untimed <= _MOST_UNTIMED * counts.requests:
        report.late_requests = round(counts.late)
        report.good_ratio = min(highest, max(lowest, good(counts.late)))
        spent = (1 - report.good_ratio) / (1 - objective)
        report.error_budget_left = round(1 - spent, _DIGITS)


def _notes(counts: Counts) -> Iterator[str]:
    if round(counts.late_at_most) > round(counts.late_at_least):
        yield (
            "The share of good requests is known only as a range, because the engine gives its "
            "latencies in buckets, or because no sidecar saw how long some requests waited. "
            f"Between {number(round(counts.late_at_least))} and "
            f"{number(round(counts.late_at_most))} requests were late."
        )
    if round(counts.untimed):
        yield (
            f"For {number(round(counts.untimed))} requests, the engine did not give a latency "
            "that has a limit. They may have been good or late."
        )
    if _is_some(counts.uncounted_seconds, counts.paid_seconds):
        yield (
            f"Requests could not be counted for {duration(round(counts.uncounted_seconds))} of "
            "its workers' time, because a sidecar was of an earlier release or could not see them."
        )
    if counts.output_tokens and _is_some(counts.tokenless_requests, counts.requests):
        share = percent(counts.tokenless_requests / counts.requests)
        yield f"The output tokens leave out {share} of the requests, whose engine shows none."
    if _is_some(counts.unpriced_seconds, counts.paid_seconds):
        share = percent(counts.unpriced_seconds / counts.paid_seconds)
        yield f"The cost is unknown for {share} of its workers' time. Set --price-per-hour on them."


def _before_the_counts(first: float | None, end: float) -> str:
    if first is None:
        return "This server has no counts yet, so the figures of this period are unknown."
    rest = "this period is unknown" if first >= end else "the time before that is unknown"
    return f"This server's counts begin at {timestamp(first)}, so {rest}."


def _is_some(part: float, whole: float) -> bool:
    return part > _NEGLIGIBLE * whole
