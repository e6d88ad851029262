"""Lines from an engine's parent, ours or systemd, among the engine's own.

They travel in the log so that they keep their place in it and are counted exactly once.
Their leading byte is removed from the engine's output, so no prompt can forge one.
"""

import signal

MARK = "\x1e"
_PREFIX = f"{MARK}enginewatch "
LAUNCH = "launch"
# Followed by the status, negative for a signal or "unknown", and by whether we passed on a stop.
EXIT = "exit"
GAP = "gap"


def line(*words: object) -> str:
    return _PREFIX + " ".join(map(str, words))


def marker(*words: object) -> bytes:
    return f"{line(*words)}\n".encode()


def read_marker(text: str) -> list[str] | None:
    return text[len(_PREFIX) :].split() if text.startswith(_PREFIX) else None


def describe_exit(status: int | None) -> str:
    """`status` is negative for a signal, and None when the engine was not our child.

    The rules in parsers/rules/endings.toml match these words, and give the hints.
    """
    if status is None:
        return "The engine's process ended without logging a shutdown"
    if status >= 0:
        return f"The engine exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"The engine was killed by signal {-status} ({names.get(-status, 'unnamed')})"
