"""How an engine is set up, and the senses in which two set-ups are the same.

The keys are stored. Changing what goes into one makes every stored result of that kind stale.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from agent.schema.hardware import Gpu
from parsers.events import EngineLimits, Setting


class EngineSetup(NamedTuple):
    """The KV cache's size is in no key: it follows free memory, and differs from start to start."""

    backend: str | None
    version: str | None
    model: str | None
    settings: Mapping[str, Setting]
    # None until the engine's command line has been read.
    flags: Mapping[str, Setting] | None
    limits: EngineLimits
    gpus: Sequence[Gpu] = ()

    def timing_key(self) -> str:
        """Return a key that stays the same while earlier timings of this worker still hold."""
        engine = (self.backend, self.version, self.model, self.settings, self.flags)
        limits = (self.limits.concurrency, self.limits.context_tokens)
        gpus = sorted((gpu.id or "", gpu.power_limit or 0) for gpu in self.gpus)
        return _key(16, engine, limits, gpus)

    def calibration_key(self, described: object, *test: object) -> str:
        """Return the key of a calibration, given what the engine's API says and what is tested."""
        gpus = sorted((gpu.uuid or gpu.id or "", gpu.power_limit or 0) for gpu in self.gpus)
        flags = () if self.flags is None else (self.flags,)
        return _key(16, described, (self.model, self.settings), gpus, *test, *flags)

    def twin_key(self, hardware: object, *test: object) -> str:
        """Return a key that is equal for workers that should be equally fast."""
        engine = (self.backend, self.model, self.settings, self.limits.concurrency)
        return _key(12, hardware, engine, *test)


def _key(length: int, *parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:length]
