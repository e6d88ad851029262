"""Follows standard input or a named pipe. What was not read cannot be read later."""

import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from agent.core.reader import Batch
from agent.tail.chain import SavedChain
from agent.tail.sniff import is_binary
from agent.tail.splitter import CHUNK, LineSplitter

_BUFFERED_CHUNKS = 16


class Stream:
    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self.problems: list[str] = []
        self.folders: set[Path] = set()
        self.ended = False
        self._splitter = LineSplitter()
        self._chunks: queue.Queue[bytes] = queue.Queue(_BUFFERED_CHUNKS)
        threading.Thread(target=self._pump, args=(name, wake), daemon=True).start()

    def poll(self) -> Batch:
        batch = Batch()
        if not self._chunks.empty():
            if chunk := self._chunks.get():
                self._splitter.feed(chunk, batch)
            else:
                self._splitter.finish(batch)
                self.ended = True
            batch.more = not self._chunks.empty()
        return batch

    def save(self) -> list[SavedChain]:
        return []

    def _pump(self, name: str, wake: Callable[[], None]) -> None:
        title = "standard input" if name == "-" else name
        try:
            descriptor = 0 if name == "-" else os.open(name, os.O_RDONLY)
            chunk = os.read(descriptor, CHUNK)
            if is_binary(chunk):
                self.problems = [f"{title} is binary; pipe in the engine's text output."]
            while chunk:
                self._chunks.put(chunk)
                wake()
                chunk = os.read(descriptor, CHUNK)
        except OSError as error:
            self.problems = [f"cannot read {title}: {error.strerror}."]
        self._chunks.put(b"")
        wake()
