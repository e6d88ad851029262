"""What is known of an engine's latest start."""

import msgspec
from msgspec.structs import asdict

from agent.reading.timeline import Timeline
from agent.schema.scrape import Scrape
from parsers.events import EngineLimits, Facts, Load, Setting


class EngineRun(Facts, rename={"engine_version": "version"}):
    port: int | None = None
    settings: dict[str, Setting] = {}
    advice: list[str] = []
    capacity: EngineLimits = msgspec.field(default_factory=EngineLimits)
    timeline: Timeline = msgspec.field(default_factory=Timeline)
    # We launched it, and its own first line has yet to come.
    unannounced: bool = False
    served: bool = False
    reloads: int = 0
    ready_line_seen: bool = False
    ready_at: float | None = None
    # It served for long enough that a failure now is no part of a crash loop.
    stable: bool = False
    logs_requests: bool = True
    accepted: int = 0
    ended: int = 0
    logged_load: Load = msgspec.field(default_factory=Load)
    scraped_load: Load = msgspec.field(default_factory=Load)
    # Each figure has one source in a start: the first to supply it.
    logged: set[str] = set()
    scraped: set[str] = set()
    baseline: Scrape | None = None
    # The counters of its metrics, without the falls that a missing or reset series would cause.
    counters: dict[str, float] = {}
    # The queue as the connections show it.
    witnessed_queue: int | None = None
    # Those on its command line that change its speed. None until that has been read.
    flags: dict[str, Setting] | None = None
    preemptions: int = 0
    # Without a log, this tells one start from the next.
    process_began: float | None = None
    is_asleep: bool = False
    # Its metrics show a sleep but not a pause, so only a change in them counts.
    metrics_show_sleep: bool = False

    @property
    def requests(self) -> int:
        """Some logs show a request when it begins, others only when it ends."""
        return max(self.accepted, self.ended)

    @property
    def load(self) -> Load:
        """Logs give the load seldom, or not when idle, so a scrape comes first."""
        fresher = {name: v for name, v in asdict(self.scraped_load).items() if v is not None}
        if self.witnessed_queue is not None:
            fresher["waiting"] = self.witnessed_queue
        return msgspec.structs.replace(self.logged_load, **fresher)
