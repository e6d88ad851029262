"""Wakes the reader when its files change, so that an idle one can poll seldom.

These are hints only. Some file systems give none, and then the frequent poll comes back.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from watchdog.events import (
    FileCreatedEvent,
    FileDeletedEvent,
    FileModifiedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

_FOLDER_EVENTS: list[type[FileSystemEvent]] = [FileCreatedEvent, FileMovedEvent, FileDeletedEvent]
_FILE_EVENTS: list[type[FileSystemEvent]] = [FileModifiedEvent]
# An event costs several times what parsing its line does, so a busy log is only polled.
_BUSY_EVENTS = 25
_QUIET_AGAIN = 10.0
_TRICKLE = 0.5
_DISTRUST = 600.0
_MOST_WATCHES = 16

# A folder, or a file and its inode: a watch stays with the file when its name moves on.
Watched = tuple[Path, int | None]


class Waker(FileSystemEventHandler):
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._watches: dict[Watched, ObservedWatch | None] = {}
        self._events = self._events_before_read = 0
        self._is_asleep = self._slept_through = self._was_stirred = self._event_is_due = False
        self._polls_until = self._stirred_at = 0.0
        self._observer = Observer()
        self._observer.start()

    def before_read(self) -> None:
        if self._events - self._events_before_read > _BUSY_EVENTS:
            self._poll_for(_QUIET_AGAIN)
        self._was_stirred = self._events != self._events_before_read
        if self._event_is_due and not self._was_stirred:
            self._poll_for(_DISTRUST)
        self._slept_through = self._is_asleep and not self._was_stirred
        self._events_before_read, self._is_asleep = self._events, False

    def after_read(self, wanted: set[Watched], lines: int) -> bool:
        """Whether the next change is sure to wake the reader."""
        # The event may only be late, so it has until the next read.
        self._event_is_due = lines > 0 and self._slept_through and bool(self._watches)
        if lines > _BUSY_EVENTS and time.monotonic() < self._polls_until:
            self._poll_for(_QUIET_AGAIN)
        polls = time.monotonic() < self._polls_until or len(wanted) > _MOST_WATCHES
        # Changes that follow each other closely are cheaper to poll for than to wake for.
        is_trickle = self._was_stirred and time.monotonic() - self._stirred_at < _TRICKLE
        self._stirred_at = time.monotonic() if self._was_stirred else self._stirred_at
        was_watching = self._watch(set() if polls else wanted)
        # Asleep first: an event from now on wakes, and an earlier one shows in the count.
        self._is_asleep = was_watching and not (polls or is_trickle or self._event_is_due)
        if self._events != self._events_before_read:
            self._is_asleep = False
        return self._is_asleep

    def on_any_event(self, event: FileSystemEvent) -> None:
        self._events += 1
        if self._is_asleep:
            self._wake()

    def _poll_for(self, seconds: float) -> None:
        self._polls_until = max(self._polls_until, time.monotonic() + seconds)

    def _watch(self, wanted: set[Watched]) -> bool:
        """True if all were watched already, so that nothing fell between the read and the watch."""
        if wanted == self._watches.keys():
            return all(self._watches.values())
        failed = {key for key, watch in self._watches.items() if watch is None}
        for key in (self._watches.keys() - wanted) | failed:
            if watch := self._watches.pop(key):
                with contextlib.suppress(KeyError):
                    self._observer.unschedule(watch)
        for path, inode in wanted - self._watches.keys():
            events = _FOLDER_EVENTS if inode is None else _FILE_EVENTS
            try:
                watch = self._observer.schedule(self, str(path), event_filter=events)
            except OSError:  # it is missing, or the kernel is out of watches
                watch = None
            self._watches[path, inode] = watch
        return False
