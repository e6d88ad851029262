"""What the sidecar needs from a source of lines."""

from typing import Protocol

import msgspec

from agent.reading.batch import Batch
from agent.tail.chain import SavedChain
from agent.tail.waker import Watched


class Place(msgspec.Struct):
    """Where to go on after a restart."""

    chains: list[SavedChain] = []
    cursor: str | None = None


class Source(Protocol):
    @property
    def problems(self) -> list[str]:
        """Why some of the log cannot be read at present."""

    @property
    def ended(self) -> bool: ...

    @property
    def catching_up(self) -> bool:
        """More of the log's history may be on its way, though a poll found nothing."""

    @property
    def watched(self) -> set[Watched]:
        """What should wake the reader when it changes. A pipe does that by itself."""

    def poll(self) -> Batch:
        """What has arrived, a bounded amount at a time. Never waits."""

    def save(self) -> Place: ...

    def close(self) -> None: ...
