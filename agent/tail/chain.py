"""One log's name, and the files that have held it.

A rotation renames the file, or copies and truncates it, and may compress the result, and all
that may happen several times while nobody looks. So after any change the chain finds the files
that it knows among the rotations, and takes on those that are newer.
"""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from agent.reading.batch import Batch
from agent.tail.locating import has_content, is_unfinished, rank_among, resume_in, resume_renamed
from agent.tail.log_file import (
    BrokenArchiveError,
    Identity,
    LogFile,
    Position,
    TruncatedError,
)
from agent.tail.rotations import rotations_of

# A renamed file stays open, since its writer may reopen late or never.
_KEPT_FILES = 8
# An open handle pins a deleted file's space, so it is held only while the file grows.
_DELETED_GRACE = 30.0
_IDLE_AFTER = 3600.0
# A folder's time moves in ticks, so a second change within one would not show.
_FOLDER_TICK = 1.0


class SavedFile(msgspec.Struct):
    position: Position
    # Nothing more will be read from it; it only marks how far the chain has come.
    closed: bool = False
    # It was the file under the log's own name, or had lines left to read.
    unfinished: bool = False


class SavedChain(msgspec.Struct):
    path: str
    target: str
    files: list[SavedFile] = []
    # The time of the newest rotation that is accounted for; None before the first look.
    rotated_ns: int | None = None
    # The time of the newest file that the follower had seen under any of its names.
    seen_ns: int | None = None


@dataclass(eq=False)
class _Link:
    saved: SavedFile
    file: LogFile | None = None
    drained: bool = False

    @property
    def position(self) -> Position:
        return self.file.position if self.file else self.saved.position

    def release(self, *, closed: bool) -> None:
        self.saved = SavedFile(self.position, closed, unfinished=not closed)
        if self.file:
            self.file.close()
        self.file = None


class Chain:
    def __init__(self, saved: SavedChain) -> None:
        self.path = Path(saved.path)
        self._target = Path(saved.target)
        self._rotated_ns = saved.rotated_ns
        self._links = [_Link(file) for file in saved.files]
        self.has_found_a_file = saved.rotated_ns is not None
        self._live: Identity | None = None
        self._looked_at: object = None
        # The file's inode, size and time when it was closed for being idle.
        self._idle_stamp: tuple[int, ...] | None = None

    def save(self, seen_ns: int | None = None) -> SavedChain:
        files = [
            SavedFile(link.position, unfinished=self._is_live(link) or not link.drained)
            if link.file
            else link.saved
            for link in self._links
        ]
        return SavedChain(str(self.path), str(self._target), files, self._rotated_ns, seen_ns)

    def close(self) -> None:
        for link in self._links:
            link.release(closed=link.saved.closed)

    @property
    def open_files(self) -> set[Identity]:
        return {link.file.identity for link in self._links if link.file}

    @property
    def rotated_ns(self) -> int:
        return self._rotated_ns or 0

    @property
    def has_files(self) -> bool:
        return bool(self._links)

    @property
    def live_file(self) -> tuple[Path, int] | None:
        return (self._target, self._live[1]) if self._live else None

    @property
    def is_spent(self) -> bool:
        return self._live is None and all(link.saved.closed for link in self._links)

    def close_if_idle(self) -> None:
        """A glob over hourly or daily files would otherwise hold ever more of them open."""
        links = [link for link in self._links if link.file]
        if len(links) == 1 and (file := links[0].file) and self._is_live(links[0]):
            stamp = _stamp(file.stat())
            if file.age > _IDLE_AFTER and stamp[1] == file.bytes_read:
                links[0].release(closed=False)
                links[0].saved.unfinished = False
                self._idle_stamp = stamp
                self._live = None
                self._looked_at = None

    def is_still_idle(self) -> bool:
        """Once the file has changed, it is found again as after a restart."""
        if self._idle_stamp is not None:
            with contextlib.suppress(OSError):
                if _stamp(self.path.stat()) == self._idle_stamp:
                    return True
        self._idle_stamp = None
        return False

    def refresh(self, batch: Batch, taken: Callable[[], set[Identity]]) -> None:
        """Follows what has happened to the name. `taken` are files that other chains read."""
        target = self.path.resolve()
        folder_ns = _stat_or_none(target.parent, "st_mtime_ns")
        view = (target, _stat_or_none(target, "st_ino"), folder_ns)
        if view == self._looked_at:
            return
        self._looked_at = None
        # Either means that a rotation is under way: look again at the next poll.
        with contextlib.suppress(FileNotFoundError, BrokenArchiveError):
            settled = self._relink(target, batch, taken())
            if settled and abs(time.time() - (folder_ns or 0) / 1e9) > _FOLDER_TICK:
                self._looked_at = view

    def read(self, batch: Batch) -> bool:
        """Reads one chunk from the oldest file that has one. True if there may be more."""
        for link in self._links:
            if link.file is None:
                if link.saved.closed:
                    continue
                return False  # not found again yet, and what follows must wait for it
            try:
                link.drained = not link.file.read(batch)
            except TruncatedError:
                link.release(closed=False)
                self._looked_at = None
                return True
            except BrokenArchiveError:
                if is_unfinished(link.file):
                    return False
                link.release(closed=True)
                batch.gaps += 1
                continue
            if not link.drained:
                return True
        return False

    def retire(self, batch: Batch, wanted: Callable[[], set[Identity]]) -> None:
        """Closes the files that will grow no more. A closed one in `wanted` would look new."""
        surplus = self._links[:-_KEPT_FILES]
        for link in self._links:
            file = link.file
            if file is None or not link.drained or self._is_live(link):
                continue
            deleted = file.stat().st_nlink == 0
            spent = link in surplus or file.compressed or (deleted and file.age > _DELETED_GRACE)
            if spent and file.identity not in wanted():
                batch.gaps += file.mid_line
                link.release(closed=True)
        self._links = [link for link in self._links if not (link.saved.closed and link in surplus)]

    def _is_live(self, link: _Link) -> bool:
        return link.file is not None and link.file.identity == self._live

    def _relink(self, target: Path, batch: Batch, taken: set[Identity]) -> bool:
        """False if a copy is being made, which the next look must judge again."""
        opened: list[LogFile] = []
        try:
            names = rotations_of(self._target)
            forbidden_ns = [0]
            for path in names:
                try:
                    opened.append(LogFile(path))
                except PermissionError:  # no reason to leave the present file unread
                    forbidden_ns.append(path.stat().st_mtime_ns)
            if target != self._target and self._target.is_file():
                opened.append(LogFile(self._target))  # the link has moved on from this file
            if target != self._target and self._rotated_ns is not None:
                # The new target may have been rotated already.
                for path in rotations_of(target):
                    if path not in names and path.stat().st_mtime_ns > self._rotated_ns:
                        try:
                            opened.append(LogFile(path))
                        except PermissionError:
                            forbidden_ns.append(path.stat().st_mtime_ns)
            rotations = list(opened)
            live = None
            with contextlib.suppress(FileNotFoundError):
                opened.append(live := LogFile(target))
            if rotations_of(self._target) != names:
                return False
            readable = [file for file in rotations if has_content(file)]
            batch.gaps += self._rotated_ns is not None and max(forbidden_ns) > self._rotated_ns
            settled = self._link_up(readable, live, batch, taken)
            self._rotated_ns = max(self._rotated_ns or 0, *forbidden_ns)
            self._target = target
            return settled
        finally:
            linked = [link.file for link in self._links]
            for file in opened:
                if file not in linked:
                    file.close()

    def _link_up(
        self, rotations: list[LogFile], live: LogFile | None, batch: Batch, taken: set[Identity]
    ) -> bool:
        last = self._links[-1].position if self._links else None
        in_place = bool(live and last and live.identity[1] == last.inode)
        # In this order, a truncation between the two steps cannot make a copy look new.
        copies = [file for file in rotations[-1:] if live and file.is_copy_of(live)]
        for link in self._links:
            if link.file and not link.file.compressed and not link.file.holds(link.position):
                link.release(closed=False)
        lost = False
        for link in list(self._links):
            if link.file is None and not link.saved.closed:
                lost |= not self._find_again(link, rotations, live)
        newer = self._newer(rotations, taken)
        copies = [file for file in newer if file in copies]
        newer = [file for file in newer if file not in copies]
        # Lines written between a copy and its truncation are in neither file.
        batch.gaps += lost or (in_place and any(file.stat().st_size for file in newer))
        self._live = live.identity if live else None
        self.has_found_a_file |= live is not None
        current = [link for link in self._links if self._is_live(link)]
        if live and not current and live.identity not in taken:
            current = [_Link(SavedFile(live.position), live)]
        older = [link for link in self._links if link not in current]
        self._links = older + [_Link(SavedFile(file.position), file) for file in newer] + current
        times = [file.stat().st_mtime_ns for file in rotations if file not in copies]
        self._rotated_ns = max([self._rotated_ns or 0, *times])
        return not copies

    def _find_again(self, link: _Link, rotations: list[LogFile], live: LogFile | None) -> bool:
        """After a restart or a truncation. False if lines may have been lost."""
        position, unfinished = link.position, link.saved.unfinished
        free = [f for f in (*rotations, live) if f and f.identity not in self.open_files]
        if not position.offset:
            self._links.remove(link)  # nothing was read from it, so it is as good as new
            return True
        link.file = resume_in(position, free, live) or resume_renamed(position, self._target.parent)
        if link.file is None:
            link.release(closed=True)
            return not unfinished
        was_copied = live and link.file is not live and live.identity[1] == position.inode
        return not (was_copied and unfinished)

    def _newer(self, rotations: list[LogFile], taken: set[Identity]) -> list[LogFile]:
        if self._rotated_ns is None:
            return []  # they were rotated before the first start
        ranks = (rank_among(rotations, link.position, link.file) for link in self._links)
        reached, is_certain = max(ranks, default=(-1, False))
        read_already = taken | self.open_files
        return [
            file
            for file in rotations[reached + 1 :]
            if file.identity not in read_already
            and (is_certain or file.stat().st_mtime_ns > self._rotated_ns)
        ]


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _stat_or_none(path: Path, field: str) -> int | None:
    try:
        return int(getattr(path.stat(), field))
    except FileNotFoundError:
        return None
