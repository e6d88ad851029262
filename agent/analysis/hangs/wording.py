"""A hang in sentences, and what to try."""

from collections.abc import Sequence

from agent.analysis.hangs.processes import Located
from agent.analysis.health.stall import DISK_HINT, resume_hint
from agent.render.units import listed
from agent.schema.hang import Activity

Group = Sequence[Located]
_DOING: dict[Activity, str] = {
    "stopped": "stopped",
    "disk_wait": "waiting for a disk or a device",
    "spinning": "using a CPU without moving on",
    "working": "computing",
    "asleep": "blocked",
}
_SLOW_HINT = "The engine is slow, but it is working, so wait."
_OUT_OF_STEP_HINT = (
    "The processes are out of step: the suspect has not begun the operation that the others are "
    "in. Look in its part of the log for an error that made it skip a step, and check that all "
    "ranks have the same settings. Then restart the engine."
)
_UNKNOWN_HINT = (
    "This is not a download, a compiler, a lock or another usual cause of a hang. Read line {line} "
    "of {file} to see what {function} {question}. Save the output of 'enginewatch stacks' before "
    "you restart the engine, and send it to the authors of that code if it hangs there again."
)


def describe_suspects(
    groups: Sequence[Group], waiting: Sequence[Group], is_everyone: bool, is_working: bool
) -> str:
    sentences = []
    for group in groups[:2]:
        who = _everyone(group) if is_everyone else _who(group)
        progress = ", and making progress" if is_working else ""
        doing = _doing(group[0], is_working)
        sentences.append(f"{who} {_be(group)} {doing}{_where(group[0])}{progress}.")
    them = "it" if sum(map(len, groups)) == 1 else "them"
    for group in waiting[:2]:
        verb = "waits" if len(group) == 1 else "wait"
        frame = group[0].place.frame
        sentences.append(f"{_who(group)} {verb} for {them} in {frame and frame.function}.")
    return " ".join(sentences)


def describe_waits(groups: Sequence[Group], peers: Group) -> str:
    """Describe processes that all wait, with none among them to blame."""
    sentences = []
    for group in groups[:3]:
        who = _everyone(group) if len(group) == len(peers) > 1 else _who(group)
        sentences.append(f"{who} {_be(group)} {_doing(group[0], False)}{_where(group[0])}.")
    size = max(process.observed.world_size or 0 for process in peers)
    present = {process.observed.rank for process in peers}
    absent = [rank for rank in range(size) if rank not in present]
    if absent and None not in present:
        noun, verb = ("Rank", "is") if len(absent) == 1 else ("Ranks", "are")
        sentences.append(f"{noun} {listed(absent)} {verb} not among this engine's processes.")
    return " ".join(sentences)


def describe_idle(processes: Group) -> str:
    if all(process.role == "idle" for process in processes):
        return "Every process of the engine is waiting for work."
    return "No process of the engine stays in one place, or waits for another."


def hint_for(group: Group, has_suspects: bool, is_working: bool) -> tuple[str | None, str | None]:
    """Return the id of the cause, and what to try."""
    if not group:
        return None, None
    first = group[0]
    rule = first.place.rule
    if first.activity == "stopped":
        return "stopped", resume_hint(process.observed.pid for process in group)
    if rule and is_working:
        return rule.id, f"{_SLOW_HINT} {rule.working_hint}"
    if first.activity == "disk_wait" and not (rule and rule.role == "job"):
        return "disk", DISK_HINT
    # A rule's hint for a wait is about ranks that cannot be seen here.
    if rule and rule.hint and not (rule.role == "peer" and has_suspects):
        return rule.id, rule.hint
    if rule and rule.role in ("peer", "idle") and has_suspects:
        return None, _OUT_OF_STEP_HINT
    frame = first.place.frame
    if frame is None:
        return None, None
    question = "is waiting for" if first.activity == "asleep" else "keeps computing"
    return None, _UNKNOWN_HINT.format(
        line=frame.line, file=frame.file, function=frame.function, question=question
    )


def _who(group: Group) -> str:
    ranks = [process.observed.rank for process in group]
    if None in ranks:
        noun = "Process" if len(group) == 1 else "Processes"
        return f"{noun} {listed([process.observed.pid for process in group])}"
    return f"{'Rank' if len(group) == 1 else 'Ranks'} {listed(ranks)}"


def _everyone(group: Group) -> str:
    noun = "processes" if group[0].observed.rank is None else "ranks"
    return f"Both {noun}" if len(group) == 2 else f"All {len(group)} {noun}"


def _be(group: Group) -> str:
    return "is" if len(group) == 1 else "are"


def _doing(process: Located, is_working: bool) -> str:
    rule = process.place.rule
    if rule is None or process.activity == "stopped":
        is_native_sleep = process.activity == "asleep" and not process.stack
        return "asleep" if is_native_sleep else _DOING[process.activity]
    if process.activity == "disk_wait" and rule.role != "job":
        return _DOING["disk_wait"]
    return rule.doing if is_working else rule.blocked or rule.doing


def _where(process: Located) -> str:
    if frame := process.place.frame:
        return f" in {frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"
    function = process.observed.kernel_function
    return f" in the kernel's {function}" if function and process.activity != "stopped" else ""
