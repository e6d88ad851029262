"""Gives the verdict on two groups of workers, from their traffic. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from agent.control.fleet.digest import EstimateSummary
from agent.control.rollouts import capacity, latency
from agent.control.rollouts.blocks import Block, GroupTraffic, Half, Part, Timeline
from agent.control.rollouts.failures import TOLERANCE, compare_failures
from agent.control.rollouts.imbalance import Imbalance, imbalance_of
from agent.control.rollouts.records import Measure, Rollout, Side, Verdict
from agent.render.units import listed, plural

# Without these there is no telling that the candidate is as good.
_NEEDED = ("failures", "rejected", "latency")
# With so many blocks, more traffic alone will seldom settle a difference in the groups' work.
_MANY_BLOCKS = 20
_DIGITS = 4


class Group(NamedTuple):
    workers: Sequence[str]
    traffic: GroupTraffic
    estimates: Sequence[EstimateSummary] = ()
    not_serving: Sequence[str] = ()
    # Those among `not_serving` whose engine has failed or hangs.
    broken: Sequence[str] = ()


def judge(baseline: Group, candidate: Group) -> Rollout:
    timeline = Timeline(baseline.traffic, candidate.traffic)
    counted, timed = timeline.counted_blocks(), timeline.timed_blocks()
    imbalance = imbalance_of(counted, timed)
    old = _side(baseline, [block.baseline for block in counted], counted)
    new = _side(candidate, [block.candidate for block in counted], counted)
    is_untimed = any(map(_is_untimed, (baseline, candidate)))
    times = latency.without_times() if is_untimed else latency.compare_latencies(timed, imbalance)
    measures = [
        *compare_failures(counted, imbalance),
        *times,
        capacity.compare_capacity(baseline.estimates, candidate.estimates, latency=times[0]),
    ]
    rollout = Rollout("unknown", "", old, new, [_rounded(measure) for measure in measures])
    if counted:
        rollout.start, rollout.end = round(counted[0].start), round(counted[-1].end)
    settled = _if_worse(baseline, candidate, measures) or _if_idle(baseline, candidate, counted)
    rollout.verdict, rollout.reason = settled or _by_measures(rollout, imbalance, len(timed))
    return rollout


def _is_untimed(group: Group) -> bool:
    whole = Part(one for own in group.traffic.values() for one in own)
    return not whole.timed and whole.total(lambda one: one.successes or 0) > _MANY_BLOCKS


def _if_worse(
    baseline: Group, candidate: Group, measures: Sequence[Measure]
) -> tuple[Verdict, str] | None:
    if worse := [measure.description for measure in measures if measure.verdict == "worse"]:
        return "worse", f"The candidate is worse at the same workload and load: {listed(worse)}."
    if 2 * len(candidate.broken) >= len(candidate.workers) and not baseline.broken:
        engines = listed(candidate.broken)
        return "worse", f"The engine has failed or hangs on {engines}, and on no baseline worker."
    return None


def _if_idle(
    baseline: Group, candidate: Group, blocks: Sequence[Block]
) -> tuple[Verdict, str] | None:
    if candidate.not_serving:
        return "unknown", f"The candidate does not serve on {listed(candidate.not_serving)}."
    for name, group in (("candidate", candidate), ("baseline", baseline)):
        if not any(group.traffic.values()):
            return "unknown", f"The {name} has reported no traffic with its present set-up."
    if not blocks:
        return "unknown", "The two groups have not yet had traffic at the same time."
    return None


def _by_measures(rollout: Rollout, imbalance: Imbalance, blocks: int) -> tuple[Verdict, str]:
    if open_measures := list(filter(_is_open, rollout.measures)):
        return "unknown", _why_unknown(rollout, open_measures, imbalance, blocks)
    if better := [m.description for m in rollout.measures if m.verdict == "better"]:
        return "better", f"The candidate is better at the same workload and load: {listed(better)}."
    return "same", (
        f"At the same workload and load, the candidate is at most "
        f"{latency.TOLERANCES['latency']:.0%} slower, and fails at most {TOLERANCE:.0%} more of "
        "its requests."
    )


def _is_open(measure: Measure) -> bool:
    """Return whether it stands in the way of calling the candidate as good as the baseline."""
    if measure.verdict != "unknown":
        return False
    if measure.name in _NEEDED:
        return True
    if measure.name == "capacity":
        return (measure.change or 0) < -capacity.TOLERANCE
    return (measure.change or 0) > latency.TOLERANCES[measure.name]


def _why_unknown(
    rollout: Rollout, measures: Sequence[Measure], imbalance: Imbalance, blocks: int
) -> str:
    if note := next((measure.note for measure in measures if measure.note), None):
        return note
    ranges = [measure.description for measure in measures if measure.low is not None]
    so_far = f": {listed(ranges)}" if ranges else ""
    is_of_times = any(measure.name in latency.TOLERANCES for measure in measures)
    if imbalance.description and is_of_times and blocks >= _MANY_BLOCKS:
        return (
            f"The candidate gets {imbalance.description}, which leaves too much doubt{so_far}. "
            "Send each worker of both groups a similar share of the same traffic."
        )
    requests = plural(rollout.candidate.requests, "request")
    return (
        f"The candidate's {requests} and the baseline's {rollout.baseline.requests:,} are too few "
        f"to tell{so_far}."
    )


def _side(group: Group, halves: Sequence[Half], blocks: Sequence[Block]) -> Side:
    whole = Part(one for half in halves for one in half.whole.slices)
    seconds = sum(block.end - block.start for block in blocks)
    workers = len({worker for half in halves for worker in half.workers})
    arrivals = whole.total(lambda one: one.arrivals)
    return Side(
        workers=list(group.workers),
        not_serving=list(group.not_serving),
        requests=whole.ended,
        requests_per_second=_short(arrivals / seconds / workers) if seconds else None,
        mean_prompt_tokens=_short(whole.mean(lambda one: one.prompt_tokens)),
        mean_output_tokens=_short(whole.mean(lambda one: one.output_tokens)),
        cache_hit_ratio=_short(whole.mean(lambda one: one.cache_hit_ratio)),
    )


def _rounded(measure: Measure) -> Measure:
    figures = (measure.baseline, measure.candidate, measure.change, measure.low, measure.high)
    baseline, candidate, change, low, high = map(_short, figures)
    return Measure(
        measure.name, measure.verdict, baseline, candidate, change, low, high, measure.note
    )


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.{_DIGITS}g}")
