"""Wakes the reader when a file appears or moves. A hint only: the poll is right without it."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from watchdog.events import (
    FileCreatedEvent,
    FileDeletedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer

# An event for each write would cost more than parsing the line does.
_EVENTS: list[type[FileSystemEvent]] = [FileCreatedEvent, FileMovedEvent, FileDeletedEvent]


class Waker(FileSystemEventHandler):
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._tried: set[Path] = set()
        self._observer = Observer()
        self._observer.start()

    def watch(self, folders: set[Path]) -> None:
        for folder in folders - self._tried:
            # The kernel may be out of watches.
            with contextlib.suppress(OSError):
                if folder.is_dir():
                    self._tried.add(folder)
                    self._observer.schedule(self, str(folder), event_filter=_EVENTS)

    def on_any_event(self, event: FileSystemEvent) -> None:
        self._wake()
