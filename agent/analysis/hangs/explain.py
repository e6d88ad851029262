"""Groups an engine's processes by place, and names those that the others wait for."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from agent.analysis.hangs.processes import Located, Observed, locate
from agent.analysis.hangs.wording import describe_idle, describe_suspects, describe_waits, hint_for
from agent.schema.hang import Hang, StackGroup

Group = list[Located]
_MAX_FRAMES = 24
_MAX_GROUPS = 12


def explain_hang(observed: Sequence[Observed], time: float) -> Hang:
    processes = [process for process in map(locate, observed) if _matters(process)]
    processes = processes or [locate(observed[0])]
    ranks = [process for process in processes if process.observed.rank is not None]
    peers = ranks if len(ranks) > 1 else processes
    groups = _grouped(processes)
    culprits = _culprits(processes, peers)
    others = [group for group in groups if group[0].key not in {c.key for c in culprits}]
    # Ranks that all do the same thing wait for none among them.
    is_everyone = len(peers) > 1 and {p.key for p in peers} == {c.key for c in culprits[:1]}
    # Without a stack, a process that sleeps or computes may simply be idle, or serving.
    has_sign = any(culprit.stack or culprit.role for culprit in culprits)
    is_frozen = any(culprit.activity == "stopped" for culprit in culprits)
    is_on_disk = any(culprit.activity == "disk_wait" for culprit in culprits)
    suspects = culprits if is_frozen or ((has_sign or is_on_disk) and not is_everyone) else []
    rest = [group for group in _grouped(peers) if group[0] not in culprits]
    waiting = [group for group in rest if group[0].role in ("peer", "lock")]
    if suspects and peers is ranks and not waiting:
        waiting = [group for group in rest if group[0].role is None and group[0].stack]
    is_working = bool(culprits) and _is_working(culprits, processes)
    if culprits:
        summary = describe_suspects(_grouped(culprits), waiting, is_everyone, is_working)
    elif waiting:
        summary = describe_waits(waiting, peers)
    else:
        summary = describe_idle(processes)
    cause, hint = hint_for(culprits or (waiting[0] if waiting else []), bool(suspects), is_working)
    return Hang(
        time=time,
        summary=summary,
        suspects=[process.observed.pid for process in suspects],
        groups=[_published(group) for group in (*_grouped(culprits), *others)][:_MAX_GROUPS],
        cause=cause,
        hint=hint,
        is_working=is_working,
    )


def _matters(process: Located) -> bool:
    """Return False for a helper, and for a shell or the like that only sleeps."""
    if process.role == "helper":
        return False
    is_known = bool(process.stack) or process.observed.rank is not None
    return is_known or process.activity != "asleep"


def _culprits(processes: Group, peers: Group) -> Group:
    """Return the processes that have the strongest kind of sign against them."""
    has_waiters = any(process.role == "peer" and process.is_steady for process in processes)
    have_ranks = peers is not processes
    ranks_wait = have_ranks and any(p.role == "peer" and p.is_steady for p in peers)

    def is_elsewhere(process: Located) -> bool:
        if process not in peers or process.role == "peer":
            return False
        if process.role == "idle":
            return ranks_wait
        # A launcher that sleeps beside its workers is not one of them.
        is_launcher = process.observed.has_children and process.activity == "asleep"
        if is_launcher and not have_ranks and process.role is None and len(peers) > 1:
            return False
        return has_waiters or process.is_steady

    # On a GPU, the ranks that wait may spin in any function, so only their number tells.
    is_vote = have_ranks and not ranks_wait and all(peer.is_steady for peer in peers)
    odd = _minority(peers) if is_vote else []
    signs: tuple[Callable[[Located], bool], ...] = (
        lambda process: process.activity == "stopped",
        lambda process: process.activity == "disk_wait",
        lambda process: process.role == "job" and bool(process.stack),
        lambda process: process.role == "job",
        lambda process: process in odd,
        lambda process: is_elsewhere(process) and process.activity != "asleep",
        is_elsewhere,
    )
    for sign in signs:
        if found := list(filter(sign, processes)):
            return found
    return _minority(peers) if all(p.role == "peer" and p.is_steady for p in peers) else []


def _minority(processes: Group) -> Group:
    """Return those that are apart from the majority, if there is one."""
    largest, *rest = _grouped(processes)
    is_majority = 2 * len(largest) > len(processes)
    return [process for group in rest for process in group] if is_majority else []


def _is_working(culprits: Group, processes: Group) -> bool:
    """Return whether their job makes progress, be it in a child such as a compiler."""
    rule = culprits[0].place.rule
    if rule is None or rule.role != "job" or rule.never_ends:
        return False
    if culprits[0].activity in ("stopped", "disk_wait"):
        return False
    return any(p.place.rule == rule and p.activity == "working" for p in processes)


def _grouped(processes: Group) -> list[Group]:
    """Return the groups with the largest first, each in the order of its ranks."""
    by_place: dict[object, Group] = defaultdict(list)
    for process in sorted(processes, key=lambda p: (p.observed.rank or 0, p.observed.pid)):
        by_place[process.key].append(process)
    return sorted(by_place.values(), key=len, reverse=True)


def _published(group: Group) -> StackGroup:
    first = group[0]
    return StackGroup(
        pids=[process.observed.pid for process in group],
        ranks=[rank for process in group if (rank := process.observed.rank) is not None],
        activity=first.activity,
        frames=list(first.stack[:_MAX_FRAMES]),
        kernel_function=None if first.stack else first.observed.kernel_function,
    )
