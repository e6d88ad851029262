"""Two results of `bench` or `calibrate` side by side, judged against their noise."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from agent.errors import UsageError
from agent.loadtest.generator.results import BenchResult, BenchRun, Distribution, title_of
from agent.render.units import UNKNOWN, duration, number
from agent.schema.calibration import Calibration, Setup

Result = BenchResult | Calibration
Verdict = Literal["regression", "improvement", "unchanged", "inconclusive"]

# Standard errors. Noise is estimated from few parts, and many figures are compared at once.
_CERTAINTY = 3.0
# How much noisier than the mean a percentile of a normal distribution is.
_PERCENTILES = {50: 1.25, 95: 2.1}
# A load has one share of failures, and its noise is known exactly, so less certainty will do.
_CERTAINTY_OF_FAILURES = 2.0
# More failures than this are a regression, however much slower the engine is allowed to be.
_MAX_NEW_FAILURES = 0.01
_SUCCESS_RATIO = "success ratio"
_LATENCIES = ("ttft", "tpot", "e2e")


class Change(msgspec.Struct):
    load: str
    figure: str
    before: float | None
    after: float | None
    # `after` over `before`, less 1.
    change: float | None
    # How large a change chance could make. None if neither result shows its noise.
    noise: float | None
    verdict: Verdict

    def cells(self) -> tuple[str, ...]:
        shown = duration if self.figure.startswith(_LATENCIES) else number
        change = UNKNOWN if self.change is None else f"{self.change:+.1%}"
        noise = UNKNOWN if self.noise is None else f"±{self.noise:.1%}"
        values = (shown(self.before), shown(self.after))
        return (self.load, self.figure, *values, change, noise, self.verdict)


class Difference(msgspec.Struct):
    name: str
    before: str | None
    after: str | None


class Comparison(msgspec.Struct):
    regressed: bool
    max_regression: float
    changes: list[Change]
    setup_differences: list[Difference]
    notes: list[str]
    # Some figure may have become worse, but the results cannot show whether it has.
    inconclusive: bool = False

    @property
    def heading(self) -> str:
        count = sum(change.verdict == "inconclusive" for change in self.changes)
        doubt = "1 figure is inconclusive" if count == 1 else f"{count} figures are inconclusive"
        if self.regressed:
            return (
                f"The second result is worse, and {doubt}"
                if count
                else "The second result is worse"
            )
        return f"A regression cannot be ruled out: {doubt}" if count else "No regression was found"


class _Figure(NamedTuple):
    value: float | None
    # Its standard error, as a share of it.
    error: float | None = None
    is_lower_bound: bool = False


def compare(before: Result, after: Result, max_regression: float) -> Comparison:
    if isinstance(before, Calibration) and isinstance(after, Calibration):
        if before.sustained is None:
            raise UsageError("The first calibration has no result, so there is nothing to compare.")
        figures = (_sustained(before), _sustained(after))
        changes = [_judge("sustained", before.sustained.unit, *figures, max_regression)]
    elif isinstance(before, BenchResult) and isinstance(after, BenchResult):
        changes = list(_bench_changes(before, after, max_regression))
    else:
        raise UsageError("Compare two results of bench or two of calibrate, not one of each.")
    units = {run.unit for result in (before, after) for run in result.runs if run.throughput}
    if len(units) > 1:
        raise UsageError(f"The results are in different units: {' and '.join(sorted(units))}.")
    old, new = _setup(before), _setup(after)
    return Comparison(
        regressed=any(each.verdict == "regression" for each in changes),
        inconclusive=any(each.verdict == "inconclusive" for each in changes),
        max_regression=max_regression,
        changes=changes,
        setup_differences=[
            Difference(name, old.get(name), new.get(name))
            for name in old | new
            if old.get(name) != new.get(name)
        ],
        notes=[*_notes("first", before, after), *_notes("second", after, before)],
    )


def _judge(load: str, name: str, old: _Figure, new: _Figure, max_regression: float) -> Change:
    errors = [each.error for each in (old, new) if each.error is not None]
    # A result that does not show its noise is taken to be as noisy as the other.
    noise = _CERTAINTY * math.hypot(errors[0], errors[-1]) if errors else None
    if not old.value or new.value is None:
        return Change(load, name, old.value, new.value, None, None, "inconclusive")
    change = new.value / old.value - 1
    worse_by = change if name.startswith(_LATENCIES) else -change
    verdict: Verdict = "regression" if worse_by > 0 else "improvement"
    if abs(change) <= max_regression:
        verdict = "unchanged"
    elif new.value and abs(change) <= (noise or 0):
        verdict = "inconclusive"
    elif (new if worse_by > 0 else old).is_lower_bound:
        verdict = "inconclusive"  # the lower figure may only have been cut short
    return Change(
        load, name, old.value, new.value, round(change, 4), noise and round(noise, 4), verdict
    )


def _sustained(result: Calibration) -> _Figure:
    if (held := result.sustained) is None:
        return _Figure(0.0)
    error = None if held.spread is None else held.spread / math.sqrt(max(1, len(held.repeats)))
    return _Figure(held.throughput, error, held.lower_bound)


def _bench_changes(
    before: BenchResult, after: BenchResult, max_regression: float
) -> Iterator[Change]:
    old_runs, new_runs = ({title_of(run): run for run in each.runs} for each in (before, after))
    if not (old_runs.keys() & new_runs.keys() or after.error):
        raise UsageError("The results have no load in common. Run bench with the same options.")
    for load, run in old_runs.items():
        if load in new_runs:
            old, new = _figures(run), _figures(new_runs[load])
            for name in old:
                yield _judge(load, name, old[name], new.get(name, _Figure(None)), max_regression)
            yield _judge_failures(load, run, new_runs[load], min(max_regression, _MAX_NEW_FAILURES))
        elif after.error or after.interrupted:
            # The second test never got as far as this load.
            verdict: Verdict = "regression" if after.error else "inconclusive"
            yield Change(load, _SUCCESS_RATIO, _success_ratio(run), None, None, None, verdict)


def _success_ratio(run: BenchRun) -> float | None:
    requests = run.succeeded + run.failed
    return run.succeeded / requests if requests else None


def _judge_failures(load: str, old: BenchRun, new: BenchRun, tolerance: float) -> Change:
    """A test of two proportions. Its noise is what chance would give if both had one share."""
    before, after = _success_ratio(old), _success_ratio(new)
    if not before or after is None:
        return Change(load, _SUCCESS_RATIO, before, after, None, None, "inconclusive")
    requests = (old.succeeded + old.failed, new.succeeded + new.failed)
    pooled = (old.succeeded + new.succeeded) / sum(requests)
    error = math.sqrt(pooled * (1 - pooled) * (1 / requests[0] + 1 / requests[1]))
    noise = _CERTAINTY_OF_FAILURES * error / before
    change = after / before - 1
    verdict: Verdict = "regression" if change < 0 else "improvement"
    if abs(change) <= tolerance:
        verdict = "unchanged"
    elif after and abs(change) <= noise:
        verdict = "inconclusive"
    return Change(load, _SUCCESS_RATIO, before, after, round(change, 4), round(noise, 4), verdict)


def _figures(run: BenchRun) -> dict[str, _Figure]:
    def error_of(name: str, factor: float) -> float | None:
        spread: Distribution | None = getattr(run, name)
        if spread is None or spread.count < 2 or not spread.mean:
            return None
        if_independent = spread.stddev / spread.mean / math.sqrt(spread.count)
        return factor * max(if_independent, run.noise.get(name, 0))

    requests = max(1, run.succeeded + run.failed)
    # At a fixed concurrency, throughput is the inverse of latency. Otherwise arrivals are random.
    error = error_of("e2e", 1) if run.concurrency else 1 / math.sqrt(requests)
    throughput = run.throughput or run.requests_per_second
    figures = {
        run.unit if run.throughput else "requests/s": _Figure(throughput, error, run.client_bound),
    }
    for name in _LATENCIES:
        for rank, factor in _PERCENTILES.items() if getattr(run, name) else ():
            value = getattr(getattr(run, name), f"p{rank}")
            figures[f"{name} p{rank}"] = _Figure(value, error_of(name, factor))
    return figures


def _setup(result: Result) -> dict[str, str]:
    setup = result.setup or Setup()
    facts: dict[str, object] = {
        "engine": setup.backend or getattr(result, "backend", None),
        "engine version": setup.engine_version or getattr(result, "engine_version", None),
        "model": result.model,
        "host": setup.host,
        **{f"flag {name}": value for name, value in setup.flags.items()},
        **{f"limit {name}": value for name, value in setup.limits.items()},
        **{f"option {name}": value for name, value in setup.options.items()},
    }
    if isinstance(result, Calibration) and (workload := result.workload):
        facts["workload"] = f"{workload.input_tokens} tokens in, {workload.output_tokens} out"
    return {name: str(value) for name, value in facts.items() if value is not None}


def _notes(which: str, result: Result, other: Result) -> Iterator[str]:
    if result.error:
        yield f"The {which} test failed. {result.error}"
    if result.setup is None:
        yield f"The {which} result does not record its set-up."
    if isinstance(result, BenchResult) and isinstance(other, BenchResult):
        if result.interrupted:
            yield f"The {which} test was interrupted."
        others = set(map(title_of, other.runs))
        if alone := [title for title in map(title_of, result.runs) if title not in others]:
            yield f"Only the {which} result has these loads: {', '.join(alone)}."
        if any(run.client_bound for run in result.runs):
            yield f"In the {which} test, the load generator was overloaded."
    elif isinstance(result, Calibration) and (held := result.sustained):
        if held.lower_bound:
            yield f"The {which} result is a lower bound."
        if held.noisy:
            yield f"The {which} result is noisy."
