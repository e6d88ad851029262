"""What a saved result says, whichever tool wrote it. It holds no prompt, reply or key."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from agent.errors import UsageError
from agent.loadtest.generator.results import Level, title_of
from agent.schema.calibration import Calibration, Setup, Throughput
from agent.schema.capacity import Mix, PerformanceModel

# A failed request takes little of the engine's time, so a run with more of them looks too fast.
_TOLERATED_FAILURES = 0.01


class Timing(NamedTuple):
    """A latency in seconds. Each tool saves a different choice of these figures."""

    mean: float
    stddev: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    # The standard error of the mean, as a share of it, if the parts of the run were compared.
    noise: float = 0.0

    def at(self, rank: str) -> float | None:
        return {"p50": self.p50, "p95": self.p95, "p99": self.p99}[rank]


class SavedRun(Throughput, kw_only=True):
    """One level of load. Rates, lengths and latencies cover its successful requests."""

    # None if the file does not say what load was asked for.
    level: Level | None
    succeeded: int
    # None if the tool does not count failures.
    failed: int | None = None
    requests_per_second: float | None = None
    mix: Mix | None = None
    # By the names ttft, tpot, itl and e2e, as docs/reference/results.md defines them.
    timings: dict[str, Timing] = {}
    # The work on requests that the end of the run cut off, counted in whole replies.
    unfinished: float = 0.0
    client_bound: bool = False

    @property
    def title(self) -> str:
        level = self.level
        if level and level.rate and level.concurrency:
            return f"{level.rate:g}/s, at most {level.concurrency} at once"
        return title_of(level) if level else "an unknown load"

    @property
    def requests(self) -> int:
        return self.succeeded + (self.failed or 0)

    @property
    def has_failed(self) -> bool:
        return (self.failed or 0) >= _TOLERATED_FAILURES * self.requests

    @property
    def failures(self) -> str | None:
        """A clause such as "3 of 100 requests failed at concurrency 8", if any did."""
        where = f" at {self.title}" if self.level else ""
        if not self.failed:
            return None if self.succeeded else f"every request failed or was cut off{where}"
        if not self.succeeded:
            return f"all {self.failed:,} requests failed{where}"
        return f"{self.failed:,} of {self.requests:,} requests failed{where}"


class SavedResult(msgspec.Struct, kw_only=True):
    # The command that wrote it.
    tool: str
    file: str = ""
    model: str | None = None
    # Unix time.
    time: float | None = None
    # Some tools write a date instead, often without its zone.
    written_time: str | None = None
    setup: Setup | None = None
    runs: list[SavedRun] = []
    error: str | None = None
    interrupted: bool = False
    # Only for the output of `calibrate`.
    calibration: Calibration | None = None
    # The model that a calibration or a sidecar has fitted already.
    performance: PerformanceModel | None = None


def joined(parts: Sequence[SavedResult]) -> SavedResult:
    """Return one result for the runs that a tool has appended to one file."""
    for part in parts[1:]:
        if difference := difference_in_deployment(parts[0], part):
            raise UsageError(
                f"{part.file} has runs of several deployments: they differ in {difference}. "
                "Put the lines of each deployment in a file of their own."
            )
    return replace(
        next((part for part in parts if part.setup), parts[0]),
        runs=[run for part in parts for run in part.runs],
        interrupted=any(part.interrupted for part in parts),
    )


def difference_in_deployment(one: SavedResult, other: SavedResult) -> str | None:
    """Return words such as "the model (a and b)", if the two measured different things."""
    if one.model and other.model and _short_name(one.model) != _short_name(other.model):
        return f"the model ({one.model} and {other.model})"
    if not (one.setup and other.setup):
        return None
    first, second = one.setup, other.setup
    facts = {
        "the engine": (first.backend, second.backend),
        "the engine's version": (first.engine_version, second.engine_version),
    }
    # Only one tool's lists of flags are equally complete.
    unset = "not set" if one.tool == other.tool and first.flags and second.flags else None
    for flag in first.flags | second.flags:
        facts[flag] = (first.flags.get(flag, unset), second.flags.get(flag, unset))
    for name, (value, other_value) in facts.items():
        if value and other_value and value != other_value:
            return f"{name} ({value} and {other_value})"
    return None


def _short_name(model: str) -> str:
    """A repository and a folder of the same model end alike."""
    return model.rstrip("/").rpartition("/")[2].lower()
