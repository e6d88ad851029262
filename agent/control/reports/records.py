"""The report as the API gives it. Times are Unix times, and what is unknown is None."""

import heapq
import math

import msgspec

from agent.control.incidents.records import FleetIncident
from agent.render.units import UNKNOWN, dollars, number, percent, plural

OBJECTIVE = 0.99


class ModelReport(msgspec.Struct, kw_only=True):
    # None for the workers whose model is unknown.
    model: str | None
    # Clients' requests of every kind. Each counts when it ends.
    requests: int | None = None
    failed_requests: int | None = None
    # Those that succeeded, and missed a latency limit of their worker.
    late_requests: int | None = None
    good_ratio: float | None = None
    # The lowest and the highest that the engines' figures allow. None if `good_ratio` is exact.
    good_ratio_range: tuple[float, float] | None = None
    # None also if the objective lies within the range.
    objective_met: bool | None = None
    # The share of the objective's allowance of bad requests that is unspent. It may be negative.
    error_budget_left: float | None = None
    # The share of the watched time in which at least one worker served.
    availability: float | None = None
    watched_seconds: float | None = None
    # These two are summed over the workers.
    served_seconds: float | None = None
    paid_seconds: float | None = None
    peak_requests_per_second: float | None = None
    output_tokens: int | None = None
    usd: float | None = None
    usd_per_million_tokens: float | None = None
    # What the figures leave out, or why one is unknown.
    notes: list[str] = []

    @property
    def title(self) -> str:
        return self.model or "Unknown model"

    @property
    def verdict(self) -> str:
        if self.objective_met is not None:
            return "objective met" if self.objective_met else "objective missed"
        return "no requests" if self.requests == 0 else "unknown"

    @property
    def tone(self) -> str:
        return {True: "good", False: "bad", None: "idle"}[self.objective_met]

    @property
    def figures(self) -> dict[str, str]:
        """Its figures as people read them, by their titles."""
        good = _share(self.good_ratio)
        if self.good_ratio_range:
            good = " to ".join(map(_share, self.good_ratio_range))
        left = self.error_budget_left
        is_overspent = left is not None and left < 0
        budget = f"{1 - (left or 0):,.0%}" if is_overspent else percent(left)
        return {
            "Good requests": good,
            "Error budget used" if is_overspent else "Error budget left": budget,
            "Availability": _share(self.availability),
            "Cost": _cost(self.usd),
            "Cost per million output tokens": _cost(self.usd_per_million_tokens),
            "Requests": number(self.requests),
            "Failed requests": number(self.failed_requests),
            "Late requests": number(self.late_requests),
            "Peak requests per second": number(self.peak_requests_per_second),
            "Output tokens": number(self.output_tokens),
        }


class PeriodReport(msgspec.Struct, kw_only=True):
    start: float = msgspec.field(name="from")
    end: float = msgspec.field(name="to")
    # When it was made.
    time: float
    objective: float
    # The model that was asked for, if any.
    model: str | None = None
    # The time of the server's oldest counts, if that is after the period's start.
    counted_from: float | None = None
    notes: list[str] = []
    models: list[ModelReport]
    incidents: list[FleetIncident]
    incidents_omitted: int = 0

    def worst_incidents(self, most: int) -> list[FleetIncident]:
        """Return those that are open, lost the most requests or lasted longest, newest first."""

        def harm(incident: FleetIncident) -> tuple[bool, int, float]:
            return incident.end is None, incident.lost_requests or 0, incident.duration

        return sorted(heapq.nlargest(most, self.incidents, key=harm), key=lambda each: -each.start)

    @property
    def goal(self) -> str:
        return (
            f"The objective is that {100 * self.objective:.10g}% of the requests are good. "
            "A good request neither fails nor misses a latency limit."
        )

    @property
    def summary(self) -> str:
        """The period in a few sentences."""
        sentences = []
        verdicts = [each.objective_met for each in self.models if each.objective_met is not None]
        if verdicts:
            sentences.append(
                f"{sum(verdicts)} of {plural(len(verdicts), 'model')} met the objective."
            )
        if unknown := sum(each.verdict == "unknown" for each in self.models):
            sentences.append(f"The result is unknown for {plural(unknown, 'model')}.")
        if costs := [each.usd for each in self.models if each.usd is not None]:
            sentences.append(f"The workers that have a price cost {_cost(sum(costs))}.")
        count = len(self.incidents)
        over = "over " if self.incidents_omitted else ""
        verb = "was" if count == 1 else "were"
        sentences.append(f"There {verb} {over}{plural(count, 'incident')}.")
        return " ".join(sentences)


def _share(ratio: float | None) -> str:
    """It is rounded down, so that a share that misses the objective never seems to meet it."""
    if ratio is None:
        return UNKNOWN
    digits = 3 if ratio > 0.999 else 2
    return f"{math.floor(round(ratio * 100 * 10**digits, 3)) / 10**digits:g}%"


def _cost(usd: float | None) -> str:
    return f"${usd:.4f}" if usd and usd < 0.1 else dollars(usd)
