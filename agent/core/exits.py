"""What can be said of an engine's death when its log says nothing."""

import signal

from parsers.causes import SHARED_HINTS
from parsers.events import Certainty, Diagnosis

_KILLED_HINT = (
    "Look in dmesg for the kernel's out-of-memory killer, and check the container's memory limit."
)
_EXITED_HINT = "Read the end of the engine's output, and check that its port is free."


def diagnose_exit(status: int | None) -> Diagnosis:
    """`status` is negative for a signal, and None when the engine was not our child."""
    if status is None:
        message, hint = "The engine's process ended without logging a shutdown", _KILLED_HINT
    elif status >= 0:
        message, hint = f"The engine exited with status {status}", _EXITED_HINT
    else:
        names = {number.value: number.name for number in signal.Signals}
        message = f"The engine was killed by signal {-status} ({names.get(-status, 'unnamed')})"
        hint = _KILLED_HINT if status == -signal.SIGKILL else SHARED_HINTS["crash"]
    return Diagnosis("crash", message, hint, Certainty.DETAIL)
