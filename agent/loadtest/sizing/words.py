"""A plan in sentences, for the terminal and the report."""

from collections.abc import Iterator

from agent.loadtest.sizing.fleet import Planner, Sizing
from agent.render.describe import LATENCY_TITLES
from agent.render.units import dollars, listed, number, percent, plural
from agent.schema.capacity import Slo


def conclusions(planner: Planner, sizing: Sizing) -> list[str]:
    sentences = list(_workload(planner, sizing))
    if sizing.workers_needed:
        sentences += [*_workers(planner, sizing), *_costs(sizing)]
    return sentences


def _workload(planner: Planner, sizing: Sizing) -> Iterator[str]:
    workload = planner.workload
    origin = f"Workload ({workload.source})" if workload.source else "Workload"
    cached = f" ({percent(sizing.cache_hit_ratio)} cached)" if sizing.cache_hit_ratio else ""
    yield (
        f"{origin}: {sizing.input_tokens:,.0f} tokens in{cached} and "
        f"{sizing.output_tokens:,.0f} out, on average."
    )
    peak = number(sizing.peak_requests_per_second)
    if workload.peak:
        yield f"The peak is {peak} requests/s, which is {workload.peak}."
    if sizing.growth != 1:
        yield (
            f"With a growth of {sizing.growth:g} times, {peak} requests/s become "
            f"{number(sizing.requests_per_second)}."
        )


def _workers(planner: Planner, sizing: Sizing) -> Iterator[str]:
    slo = zip(Slo._fields, planner.policy.slo, strict=True)
    if limits := [f"{LATENCY_TITLES[name].lower()} {limit:g} s" for name, limit in slo if limit]:
        yield f"Limits on the p95: {listed(limits)}."
    concurrency = planner.policy.concurrency
    capacity = number(sizing.requests_per_second_per_worker)
    needed = f"Workers needed for {number(sizing.requests_per_second)} requests/s"
    if sizing.lower_bound:
        yield (
            f"One worker sustains {capacity} requests/s at the highest load that was measured, "
            f"which is {concurrency:,} at once. This is a lower bound: it may take much more."
        )
        yield (
            f"{needed} at that load: {number(sizing.workers_needed)}. "
            "Add results at higher loads to see whether fewer would do."
        )
    else:
        at_once = f" with at most {concurrency:,} at once" if concurrency else ""
        yield (
            f"One worker sustains {capacity} requests/s ({number(sizing.low)} to "
            f"{number(sizing.high)}){at_once}, limited by {sizing.bottleneck}."
        )
        yield (
            f"{needed}: {number(sizing.workers_needed)}. At the low end of that range: "
            f"{number(sizing.workers_needed_at_most)}."
        )
    spare = f", and includes {plural(sizing.spare, 'spare worker')}" if sizing.spare else ""
    yield f"That is for a target utilization of {percent(sizing.target_utilization)}{spare}."


def _costs(sizing: Sizing) -> Iterator[str]:
    if sizing.usd_per_month is None:
        return
    yield f"The fleet costs {dollars(sizing.usd_per_month)} a month."
    yield (
        f"A million output tokens cost {price(sizing.usd_per_million_tokens)} at the mean load of "
        f"{number(sizing.mean_requests_per_second)} requests/s, and would cost "
        f"{price(sizing.usd_per_million_tokens_at_capacity)} on fully used workers."
    )


def price(amount: float | None) -> str:
    """A price of a few cents keeps two significant digits."""
    return f"${amount:.2g}" if amount and 1e-4 <= amount < 0.1 else dollars(amount)
