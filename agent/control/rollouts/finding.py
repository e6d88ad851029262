"""Finds the rollouts among a model's workers, which are its groups with different builds."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import astuple

from agent.control.fleet.builds import Build
from agent.control.fleet.views import WorkerView, natural_key

_MAX_CANDIDATES = 3
# In a fleet of more builds than this, the rarest are left out.
_MAX_BUILDS = 16
# Builds that began to serve within this many seconds of each other are equally old.
_SAME_AGE = 120.0


class Pair(NamedTuple):
    baseline: list[WorkerView]
    candidate: list[WorkerView]
    # Nothing shows which of the two is the new one.
    is_symmetric: bool


class _Cohort(NamedTuple):
    build: Build
    workers: list[WorkerView]

    @property
    def since(self) -> float:
        return min(w.digest.deployment.since for w in self.workers if w.digest.deployment)

    @property
    def rank(self) -> tuple[tuple[str, ...], int]:
        """Among builds of the same age, the older version is the baseline, or the larger group."""
        return natural_key(self.build.version or ""), -len(self.workers)


def pairs_among(members: Iterable[WorkerView]) -> list[Pair]:
    """Return the oldest build's workers, with those of each of the newest other builds."""
    cohorts = _cohorts(members)
    if len(cohorts) < 2:
        return []
    first = min(cohort.since for cohort in cohorts)
    oldest = [cohort for cohort in cohorts if cohort.since <= first + _SAME_AGE]
    baseline = min(oldest, key=lambda cohort: (cohort.rank, cohort.since))
    others = sorted((c for c in cohorts if c is not baseline), key=lambda cohort: -cohort.since)
    return [
        Pair(
            baseline.workers,
            cohort.workers,
            is_symmetric=cohort.since <= first + _SAME_AGE and cohort.rank == baseline.rank,
        )
        for cohort in others[:_MAX_CANDIDATES]
    ]


def _cohorts(members: Iterable[WorkerView]) -> list[_Cohort]:
    by_build: dict[Build, list[WorkerView]] = defaultdict(list)
    for worker in members:
        if (deployment := worker.digest.deployment) and not worker.is_gone:
            by_build[deployment.build].append(worker)
    cohorts: list[_Cohort] = []
    # The best known builds come first, so that a partly known one joins the largest that it may be.
    for build in sorted(by_build, key=lambda b: (astuple(b).count(None), -len(by_build[b]))):
        if alike := next((cohort for cohort in cohorts if cohort.build.may_be(build)), None):
            alike.workers.extend(by_build[build])
        elif len(cohorts) < _MAX_BUILDS:
            cohorts.append(_Cohort(build, by_build[build]))
    return cohorts
