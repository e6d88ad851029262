"""Where the processes of a stuck or stalled engine are."""

from typing import Literal

import msgspec

Activity = Literal["stopped", "disk_wait", "spinning", "working", "asleep"]


class Frame(msgspec.Struct, frozen=True):
    # The file's path within its package, or else its bare name.
    file: str
    line: int  # The line number.
    function: str  # The function's name.


class StackGroup(msgspec.Struct, kw_only=True):
    """The processes that are in the same place."""

    pids: list[int]  # Their process ids.
    # The ranks of those that have one.
    ranks: list[int] = []
    activity: Activity  # A spinning process uses a CPU and stays in one place.
    # The Python stack, with the innermost frame first. It is empty for a native program.
    frames: list[Frame] = []
    # Without frames, the kernel function that the main thread waits in, if that can be seen.
    kernel_function: str | None = None


class Hang(msgspec.Struct, kw_only=True):
    # The Unix time at which the stacks were read.
    time: float
    # Which process is where, and who waits for it.
    summary: str
    # The ids of the processes that the others wait for.
    suspects: list[int] = []
    # The suspects' groups come first.
    groups: list[StackGroup] = []
    # The id of the rule that recognised the place.
    cause: str | None = None
    hint: str | None = None  # What to try.
    # The engine is slow, but is making progress.
    is_working: bool = False
    # What could not be read, and what would allow it.
    note: str | None = None
