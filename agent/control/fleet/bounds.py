"""Limits on reported values, so that one worker's nonsense cannot spoil the fleet's view."""

MAX_TEXT = 600


def bounded(figure: float | None) -> float | None:
    return figure if figure is not None and 0 <= figure < 1e15 else None


def bounded_count(figure: int | None) -> int | None:
    return figure if figure is not None and 0 <= figure < 1e15 else None


def short(text: str | None) -> str | None:
    return text and text[:MAX_TEXT]
