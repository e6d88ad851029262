"""Finds a file that was being read among a log's rotations."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from agent.tail.log_file import WINDOW, BrokenArchiveError, LogFile, Position

# How long a broken archive is taken to be one that is still being written.
_ARCHIVE_GRACE = 10.0


def is_unfinished(archive: LogFile) -> bool:
    return archive.age < _ARCHIVE_GRACE


def has_content(file: LogFile) -> bool:
    """An empty plain file counts, since its writer may still have it open."""
    try:
        return bool(file.peek(0, WINDOW)) or not file.compressed
    except BrokenArchiveError:
        if is_unfinished(file):
            raise
        return False


def resume_in(position: Position, files: Sequence[LogFile], live: LogFile | None) -> LogFile | None:
    """The file that holds what was read, set to go on from there."""
    # The device number is left out, since it can change with a reboot.
    same_inode = [file for file in files if file.identity[1] == position.inode]
    # A short log is easily repeated, so under the log's own name it needs its own inode.
    others = [file for file in files if file is not live or position.offset >= WINDOW]
    for file in (*same_inode, *others):
        try:
            if file.starts_like(position) and file.resume(position):
                return file
        except BrokenArchiveError:
            if is_unfinished(file):
                raise
    return None


def resume_renamed(position: Position, folder: Path) -> LogFile | None:
    """The same file under any other name in its folder."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.is_file() and path.stat().st_ino == position.inode:
                file = LogFile(path)
                if not file.compressed and file.resume(position):
                    return file
                file.close()
    return None


def rank_among(
    rotations: Sequence[LogFile], position: Position, file: LogFile | None
) -> tuple[int, bool]:
    """Which rotation a file has become, or -1, and whether that is certain."""
    if file is not None:
        identities = [rotation.identity for rotation in rotations]
        if file.identity in identities:
            return identities.index(file.identity), True
        if file.stat().st_nlink:
            return -1, False  # it still exists, so no rotation is its archive
        position = position if position.offset else file.after_first_line()
    if not position.offset:
        return -1, False
    alike = [index for index, each in enumerate(rotations) if each.starts_like(position)]
    if len(alike) == 1 and rotations[alike[0]].compressed:
        return alike[0], True  # spares unpacking the whole archive
    for index in alike:
        with contextlib.suppress(BrokenArchiveError):
            if rotations[index].holds(position):
                return index, True
    # A copy lacks the lines that were read from the original after it was made.
    return (alike[-1], False) if alike else (-1, False)
