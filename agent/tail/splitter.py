"""Cuts bytes into lines, in bounded memory."""

from agent.core.reader import Batch
from parsers.envelopes import MAX_LINE

# Smaller than MAX_LINE, so only a line that spans chunks can be too long.
CHUNK = 256 * 1024


class LineSplitter:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._too_long = False
        # Bytes taken since the last line end, kept or not.
        self.pending = 0

    def feed(self, chunk: bytes, batch: Batch) -> None:
        end = chunk.rfind(b"\n")
        self.pending = len(chunk) - end - 1 if end >= 0 else self.pending + len(chunk)
        if b"\0" in chunk:
            # A writer that keeps its offset after a truncation leaves zeros in front of its line.
            chunk = chunk.replace(b"\0", b"")
        first, newline, rest = chunk.partition(b"\n")
        self._hold(first)
        if newline:
            self._end_line(batch)
            whole, newline, unfinished = rest.rpartition(b"\n")
            if newline:
                batch.lines += whole.decode(errors="replace").split("\n")
            self._hold(unfinished)

    def finish(self, batch: Batch) -> None:
        """The input is over, so its last line needs no newline."""
        if self._unfinished or self._too_long:
            self._end_line(batch)
        self.pending = 0

    def _hold(self, piece: bytes) -> None:
        if self._too_long or len(self._unfinished) + len(piece) > MAX_LINE:
            self._too_long = True
            self._unfinished.clear()
        else:
            self._unfinished += piece

    def _end_line(self, batch: Batch) -> None:
        if self._too_long:
            batch.oversized += 1
        else:
            batch.lines.append(self._unfinished.decode(errors="replace"))
        self._unfinished.clear()
        self._too_long = False
