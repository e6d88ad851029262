"""Writes the files that commands are asked for."""

from pathlib import Path

from agent.errors import UsageError


def write_file(path: Path, text: str, *, keep: bool = False) -> None:
    try:
        with path.open("a" if keep else "w", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
