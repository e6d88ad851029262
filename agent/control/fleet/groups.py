"""Groups the workers that have the same problem."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from agent.control.fleet.troubles import Trouble, name_in
from agent.control.fleet.views import Subject, WorkerView, natural_key
from agent.schema.health import urgency

_MAX_NAMES = 8
_TITLES = {
    "oom": "same OOM",
    "cuda": "same CUDA error",
    "nccl": "same NCCL error",
    "model_load": "same failure to load",
    "config": "same bad setting",
    "duplicate_id": "each under a duplicate id",
}


class Case(NamedTuple):
    subject: Subject
    trouble: Trouble
    first: float
    last: float
    # How often it happened. It is 0 for a present state, whose occurrences are cases of their own.
    times: int = 0


class Member(msgspec.Struct):
    """One worker's part in a group."""

    worker: str
    state: str
    count: int
    first: float
    last: float


class Group(msgspec.Struct):
    # Such as "9 workers, same OOM, all on vLLM 0.32".
    summary: str
    # The state, kind, reason and hint are those of the most urgent case.
    state: str
    kind: str | None
    reason: str
    hint: str | None
    workers: list[str]
    first: float
    last: float
    evidence: list[str] = []
    cause: str = ""
    count: int = 1
    members: list[Member] = []
    # Only if the problem is a model's, and not a worker's.
    model: str | None = None
    # It began at an unknown time before `first`.
    began_earlier: bool = False

    @property
    def title(self) -> str:
        """Its summary, with the first few names if it has several workers."""
        names = ", ".join(self.workers[:_MAX_NAMES])
        if len(self.workers) > _MAX_NAMES:
            names += ", …"
        return f"{self.summary} ({names})" if len(self.workers) > 1 else self.summary


def open_cases(workers: Iterable[WorkerView]) -> list[Case]:
    return [
        Case(worker.subject, trouble, since := trouble.since or worker.since, since)
        for worker in workers
        for trouble in worker.troubles.values()
    ]


def by_cause(cases: Iterable[Case]) -> list[Group]:
    """Return the groups, the most urgent first, and then the largest."""
    alike: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        alike[case.trouble.id].append(case)
    groups = [_group(same) for same in alike.values()]
    return sorted(
        groups, key=lambda group: (urgency(group.state), -len(group.workers), -group.last)
    )


def most_urgent(cases: Iterable[Case]) -> Case:
    return min(
        cases, key=lambda case: (urgency(case.trouble.state), natural_key(case.subject.worker))
    )


def _group(cases: Sequence[Case]) -> Group:
    subject, worst, *_ = most_urgent(cases)
    by_worker: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_worker[case.subject.worker].append(case)
    members = [
        _member(name, by_worker[name]) for name in sorted(by_worker, key=natural_key) if name
    ]
    name = (worst.kind or name_in(worst.id) or worst.state).replace("_", " ")
    summary = f"{subject.worker or subject.model}: {name}"
    if len(members) > 1:
        title = _TITLES.get(worst.kind or worst.state, f"same {name}" if worst.kind else name)
        shared = _in_common([case.subject for case in cases])
        summary = ", ".join((f"{len(members):,} workers", title, *shared))
    dated: Sequence[Member | Case] = members or cases
    return Group(
        summary=summary,
        state=worst.state,
        kind=worst.kind,
        reason=worst.text,
        hint=worst.hint,
        workers=[member.worker for member in members],
        first=min(each.first for each in dated),
        last=max(each.last for each in dated),
        evidence=worst.evidence,
        cause=worst.id,
        count=sum(member.count for member in members) or 1,
        members=members,
        began_earlier=min(cases, key=lambda case: case.first).trouble.began_earlier,
        model=None if members else subject.model,
    )


def _member(name: str, cases: Sequence[Case]) -> Member:
    # A present state began with one of the occurrences, which have the better times.
    dated = [case for case in cases if case.times] or cases
    return Member(
        worker=name,
        state=most_urgent(cases).trouble.state,
        count=sum(case.times for case in cases) or 1,
        first=min(case.first for case in dated),
        last=max(case.last for case in dated),
    )


def _in_common(subjects: Sequence[Subject]) -> list[str]:
    traits = (
        ("all on", {each.engine for each in subjects}),
        ("all with", {each.gpu for each in subjects}),
        ("all serving", {each.model for each in subjects}),
    )
    shared = (f"{words} {next(iter(values))}" for words, values in traits if _is_one(values))
    return list(shared)[:2]


def _is_one(values: set[str | None]) -> bool:
    return len(values) == 1 and None not in values
