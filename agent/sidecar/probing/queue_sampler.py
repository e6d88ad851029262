"""Takes closer readings of an engine whose wait for a slot is estimated from its queue."""

import time

from msgspec.structs import replace

from agent.core.scraped import Scrape
from agent.engines.client import EngineClient
from parsers.registry import BACKENDS

# An answer that took longer has waited for a step, and lacks the requests that came during it.
_PROMPT_ANSWER = 0.05
_MAX_REPEATS = 2


class QueueSampler:
    def __init__(self, backend: str, *, has_log: bool) -> None:
        self._backend, self._has_log = backend, has_log
        self._is_estimated = has_log and backend in BACKENDS and BACKENDS[backend].times_omit_queue
        self._shows_queue = False

    def is_due(self, latest: Scrape | None, *, log_shows_work: bool) -> bool:
        """A reading stands until the next one, so the last must be of the idle engine."""
        return self._shows_queue and (log_shows_work or bool(latest and latest.load.running))

    def scrape(self, client: EngineClient, role: str | None) -> Scrape | None:
        self._shows_queue, longest = False, 0
        for _ in range(1 + _MAX_REPEATS):
            began = time.monotonic()
            scrape = client.scrape(self._backend, role, has_log=self._has_log)
            if not self._is_estimated or scrape is None or scrape.load.waiting is None:
                return scrape
            longest = max(scrape.load.waiting, longest if scrape.load.running else 0)
            scrape.load = replace(scrape.load, waiting=longest)
            scrape.round_trip = time.monotonic() - began
            if not scrape.load.running or scrape.round_trip < _PROMPT_ANSWER:
                break
        self._shows_queue = True
        return scrape
