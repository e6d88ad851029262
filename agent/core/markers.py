"""The lines that the parent of `run -- COMMAND` writes among the engine's own.

They travel in the log so that they keep their place in it and are counted exactly once.
The parent removes the leading byte from the engine's output, so no prompt can forge one.
"""

MARK = "\x1e"
_PREFIX = f"{MARK}enginewatch "
LAUNCH = "launch"
# Followed by the status, negative for a signal or "unknown", and by whether we passed on a stop.
EXIT = "exit"
GAP = "gap"


def marker(*words: object) -> bytes:
    return f"{_PREFIX}{' '.join(map(str, words))}\n".encode()


def read_marker(line: str) -> list[str] | None:
    return line[len(_PREFIX) :].split() if line.startswith(_PREFIX) else None
