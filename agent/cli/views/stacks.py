"""A hang's groups of processes in the terminal."""

from rich.text import Text

from agent.render.units import listed
from agent.schema.hang import Hang
from parsers.redact import printable


def render_stacks(hang: Hang, frames: int) -> Text:
    """Show each group with so many of its innermost frames."""
    lines = []
    for group in hang.groups:
        ranks = f"rank {listed(group.ranks)}, " if group.ranks else ""
        where = f" in the kernel's {group.kernel_function}" if group.kernel_function else ""
        heading = f"{ranks}pid {listed(group.pids)}: {group.activity.replace('_', ' ')}{where}"
        lines.append(Text(printable(heading), "red" if group.pids[0] in hang.suspects else ""))
        for frame in group.frames[:frames]:
            lines.append(Text(printable(f"  {frame.function} ({frame.file}:{frame.line})"), "dim"))
    if hang.note:
        lines.append(Text(hang.note, "yellow"))
    return Text("\n").join(lines)
