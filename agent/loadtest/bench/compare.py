"""Two results of load tests or of calibrations side by side, judged against their noise."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from agent.errors import UsageError
from agent.loadtest.saved import own
from agent.loadtest.saved.result import SavedResult, SavedRun, Timing
from agent.loadtest.saved.source import Source, describe_lengths, length_difference, source_of
from agent.render.describe import LATENCY_TITLES
from agent.render.units import UNKNOWN, duration, listed, number
from agent.schema.calibration import Calibration, Setup

Verdict = Literal["regression", "improvement", "unchanged", "inconclusive"]

# Standard errors. Noise is estimated from few parts, and many figures are compared at once.
_CERTAINTY = 3.0
# How much noisier than the mean a percentile of a normal distribution is.
_PERCENTILES = {"p50": 1.25, "p95": 2.1, "p99": 3.7}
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

    @property
    def title(self) -> str:
        """The figure's name in full, such as "First token, p95"."""
        name, _, rank = self.figure.partition(" ")
        return f"{LATENCY_TITLES[name]}, {rank}" if name in _LATENCIES else self.figure.capitalize()

    def cells(self) -> tuple[str, ...]:
        shown = duration if self.figure.startswith(_LATENCIES) else number
        change = UNKNOWN if self.change is None else f"{self.change:+.1%}"
        noise = UNKNOWN if self.noise is None else f"±{self.noise:.1%}"
        values = (shown(self.before), shown(self.after))
        return (*values, change, noise, self.verdict)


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
    before: Source
    after: Source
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


class _Pair(NamedTuple):
    """The runs of both results at one load. One of them may be missing."""

    load: str
    old: SavedRun | None
    new: SavedRun | None


def compare(before: SavedResult, after: SavedResult, max_regression: float) -> Comparison:
    _check(before, is_baseline=True)
    _check(after, is_baseline=False)
    if before.calibration and after.calibration:
        if (held := before.calibration.sustained) is None:
            raise UsageError("The first calibration has no result, so there is nothing to compare.")
        figures = (_sustained(before.calibration), _sustained(after.calibration))
        changes = [_judge("sustained", held.unit, *figures, max_regression)]
        notes = []
    elif before.calibration or after.calibration:
        raise UsageError("Compare two load tests or two calibrations, not one of each.")
    else:
        pairs = _pairs(before.runs, after.runs)
        changes = list(_changes(pairs, after, max_regression))
        notes = list(_notes_on_loads(pairs))
    if before.tool != after.tool:
        notes.append("The results are from different tools, which do not measure in the same way.")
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
        notes=[*_notes("first", before), *_notes("second", after), *notes],
        before=source_of(before),
        after=source_of(after),
    )


def _check(result: SavedResult, *, is_baseline: bool) -> None:
    """New failures are a regression, but another tool's failed test is nothing to go by."""
    if result.tool == own.STATUS:
        raise UsageError(f"{result.file} is a status. Give a load test or a calibration.")
    if result.tool in own.TOOLS:
        return
    if all(run.has_failed if is_baseline else not run.succeeded for run in result.runs):
        raise UsageError(f"{result.file} cannot be compared, because {result.runs[0].failures}.")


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


def _pairs(before: list[SavedRun], after: list[SavedRun]) -> list[_Pair]:
    """Match runs by their load, and by their lengths where a file repeats a load."""
    if len(before) == len(after) == 1 and not (before[0].level and after[0].level):
        return [_Pair((before[0] if before[0].level else after[0]).title, before[0], after[0])]
    candidates = sorted(
        (length_difference(old.mix, new.mix), first, second)
        for first, old in enumerate(before)
        for second, new in enumerate(after)
        if old.title == new.title
    )
    matches: dict[int, int] = {}
    for _, first, second in candidates:
        if first not in matches and second not in matches.values():
            matches[first] = second
    pairs = [
        _Pair(load, before[index], after[matches[index]] if index in matches else None)
        for index, load in enumerate(_distinct_titles(before))
    ]
    return pairs + [
        _Pair(load, None, after[index])
        for index, load in enumerate(_distinct_titles(after))
        if index not in matches.values()
    ]


def _distinct_titles(runs: list[SavedRun]) -> Iterator[str]:
    repeats = Counter(run.title for run in runs)
    for position, run in enumerate(runs, 1):
        yield run.title if repeats[run.title] == 1 else f"{run.title} (run {position})"


def _changes(pairs: list[_Pair], after: SavedResult, max_regression: float) -> Iterator[Change]:
    if not (any(pair.old and pair.new for pair in pairs) or after.error):
        old_loads = listed([pair.load for pair in pairs if pair.old]) or "none"
        new_loads = listed([pair.load for pair in pairs if pair.new]) or "none"
        raise UsageError(
            f"The results have no load in common. The first has {old_loads}, and the second "
            f"{new_loads}. Run both tests with the same options."
        )
    for load, old, new in pairs:
        if old and new:
            for name, figures in _figures(old, new).items():
                yield _judge(load, name, *figures, max_regression)
            if old.failed is not None and new.failed is not None:
                yield _judge_failures(load, old, new, min(max_regression, _MAX_NEW_FAILURES))
        elif old and (after.error or after.interrupted):
            # The second test never got as far as this load.
            verdict: Verdict = "regression" if after.error else "inconclusive"
            yield Change(load, _SUCCESS_RATIO, _success_ratio(old), None, None, None, verdict)


def _success_ratio(run: SavedRun) -> float | None:
    return run.succeeded / run.requests if run.requests else None


def _judge_failures(load: str, old: SavedRun, new: SavedRun, tolerance: float) -> Change:
    """A test of two proportions. Its noise is what chance would give if both had one share."""
    before, after = _success_ratio(old), _success_ratio(new)
    if not before or after is None:
        return Change(load, _SUCCESS_RATIO, before, after, None, None, "inconclusive")
    pooled = (old.succeeded + new.succeeded) / (old.requests + new.requests)
    error = math.sqrt(pooled * (1 - pooled) * (1 / old.requests + 1 / new.requests))
    noise = _CERTAINTY_OF_FAILURES * error / before
    change = after / before - 1
    verdict: Verdict = "regression" if change < 0 else "improvement"
    if abs(change) <= tolerance:
        verdict = "unchanged"
    elif after and abs(change) <= noise:
        verdict = "inconclusive"
    return Change(load, _SUCCESS_RATIO, before, after, round(change, 4), round(noise, 4), verdict)


def _figures(old: SavedRun, new: SavedRun) -> dict[str, tuple[_Figure, _Figure]]:
    """Return each figure before and after, by its name."""
    unit = old.unit if old.throughput else "requests/s"
    figures = {unit: (_throughput(old, unit), _throughput(new, unit))}
    for name in _LATENCIES:
        for rank in _ranks(old.timings.get(name), new.timings.get(name)):
            figures[f"{name} {rank}"] = (_latency(old, name, rank), _latency(new, name, rank))
    return figures


def _ranks(old: Timing | None, new: Timing | None) -> list[str]:
    """Return the median and one higher percentile. By default, vLLM saves only the 99th."""
    if old is None:
        return []
    saved = [rank for rank in _PERCENTILES if None not in (old.at(rank), (new or old).at(rank))]
    return saved[:2]


def _throughput(run: SavedRun, unit: str) -> _Figure:
    if run.level and (run.level.rate or run.level.time_scale):
        error: float | None = 1 / math.sqrt(max(1, run.requests))  # that of random arrivals
    else:
        # While the engine sets the pace, throughput is the inverse of latency.
        error = _error_of_mean(run, "e2e" if "e2e" in run.timings else "tpot")
    value = run.requests_per_second if unit == "requests/s" else run.throughput
    return _Figure(value if run.succeeded else 0.0, error, run.client_bound)


def _latency(run: SavedRun, name: str, rank: str) -> _Figure:
    if name not in run.timings:
        return _Figure(None)
    error = _error_of_mean(run, name)
    return _Figure(run.timings[name].at(rank), error and _PERCENTILES[rank] * error)


def _error_of_mean(run: SavedRun, name: str) -> float | None:
    timing = run.timings.get(name)
    if timing is None or timing.stddev is None or run.succeeded < 2 or not timing.mean:
        return None
    if_independent = timing.stddev / timing.mean / math.sqrt(run.succeeded)
    return max(if_independent, timing.noise)


def _setup(result: SavedResult) -> dict[str, str]:
    setup = result.setup or Setup()
    facts: dict[str, object] = {
        "engine": setup.backend,
        "engine version": setup.engine_version,
        "model": result.model,
        "host": setup.host,
        **{f"flag {name}": value for name, value in setup.flags.items()},
        **{f"limit {name}": value for name, value in setup.limits.items()},
        **{f"option {name}": value for name, value in setup.options.items()},
    }
    if result.calibration and (workload := result.calibration.workload):
        facts["workload"] = f"{workload.input_tokens} tokens in, {workload.output_tokens} out"
    return {name: str(value) for name, value in facts.items() if value is not None}


def _notes(which: str, result: SavedResult) -> Iterator[str]:
    if result.error:
        yield f"The {which} test failed. {result.error}"
    if result.setup is None:
        yield f"The {which} result does not record its set-up."
    if result.calibration:
        held = result.calibration.sustained
        if held and held.lower_bound:
            yield f"The {which} result is a lower bound."
        if held and held.noisy:
            yield f"The {which} result is noisy."
        return
    if result.interrupted:
        yield f"The {which} test was interrupted."
    if any(run.client_bound for run in result.runs):
        yield f"In the {which} test, the load generator was overloaded."
    if failures := [run.failures for run in result.runs if run.failures]:
        yield f"In the {which} test, {listed(failures)}."
    if any(run.failed is None for run in result.runs):
        yield f"The {which} result does not say whether any request failed."


def _notes_on_loads(pairs: list[_Pair]) -> Iterator[str]:
    if alone := [pair.load for pair in pairs if pair.new is None]:
        yield f"Only the first result has these loads: {', '.join(alone)}."
    if alone := [pair.load for pair in pairs if pair.old is None]:
        yield f"Only the second result has these loads: {', '.join(alone)}."
    both = [(load, old, new) for load, old, new in pairs if old and new]
    if not all(old.level and new.level for _, old, new in both):
        yield "A result does not record its load, so both are taken to have had the same."
    unlike = [
        (load, old.mix, new.mix)
        for load, old, new in both
        if old.mix and new.mix and length_difference(old.mix, new.mix)
    ]
    if unlike:
        loads, before, after = map(list, zip(*unlike, strict=True))
        yield (
            f"At {listed(loads)}, the requests were not alike. They had {describe_lengths(before)} "
            f"before, and {describe_lengths(after)} after."
        )
