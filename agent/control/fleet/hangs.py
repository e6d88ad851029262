"""A hung engine's stacks, as the server keeps them and as evidence."""

from collections.abc import Iterator

from msgspec.structs import replace

from agent.control.fleet.bounds import MAX_TEXT, short
from agent.render.describe import describe_processes
from agent.schema.hang import Frame, Hang, StackGroup

_MAX_GROUPS = 8
_MAX_FRAMES = 30
_MAX_PROCESSES = 64
_MAX_NAME = 120
# A notice shows five lines of evidence.
_EVIDENCE_GROUPS = 3
_EVIDENCE_FRAMES = 3


def bounded_hang(hang: Hang) -> Hang:
    return replace(
        hang,
        summary=hang.summary[:MAX_TEXT],
        suspects=hang.suspects[:_MAX_PROCESSES],
        groups=[_bounded_group(group) for group in hang.groups[:_MAX_GROUPS]],
        cause=short(hang.cause),
        hint=short(hang.hint),
        note=short(hang.note),
    )


def evidence_of(hang: Hang) -> Iterator[str]:
    """Yield where the suspects and the others are, and what could not be read."""
    hang = bounded_hang(hang)
    for group in hang.groups[:_EVIDENCE_GROUPS]:
        frames = group.frames[:_EVIDENCE_FRAMES]
        places = ", called from ".join(f"{at.function} ({at.file}:{at.line})" for at in frames)
        where = f", in {places}" if places else ""
        yield f"{describe_processes(group, hang.suspects)}{where}."
    if hang.note:
        yield hang.note


def _bounded_group(group: StackGroup) -> StackGroup:
    frames = [
        Frame(frame.file[-_MAX_NAME:], frame.line, frame.function[:_MAX_NAME])
        for frame in group.frames[:_MAX_FRAMES]
    ]
    return replace(
        group,
        pids=group.pids[:_MAX_PROCESSES],
        ranks=group.ranks[:_MAX_PROCESSES],
        frames=frames,
        kernel_function=group.kernel_function and group.kernel_function[:_MAX_NAME],
    )
