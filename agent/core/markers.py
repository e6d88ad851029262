"""Lines from an engine's parent, ours or systemd, among the engine's own.

They travel in the log so that they keep their place in it and are counted exactly once.
Their leading byte is removed from the engine's output, so no prompt can forge one.
"""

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
