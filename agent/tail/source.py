"""What the sidecar needs from a source of lines."""

from pathlib import Path
from typing import Protocol

from agent.core.reader import Batch
from agent.tail.chain import SavedChain


class Source(Protocol):
    # Why some of the log cannot be read at present.
    problems: list[str]

    @property
    def ended(self) -> bool: ...

    @property
    def folders(self) -> set[Path]:
        """Where a new or renamed file should wake the reader."""

    def poll(self) -> Batch:
        """What has arrived, a bounded amount at a time. Never waits."""

    def save(self) -> list[SavedChain]: ...
