"""What only a clock can tell about an engine: how long each thing has lasted."""

from agent.core.fold import STABLE_AFTER, Fold
from agent.core.scraped import Scrape
from agent.core.status import CurrentLoad
from parsers.registry import BACKENDS

UNKNOWN_LINES_FOR_BLIND = 20
_BLIND_AFTER = 2.0
_UNLOGGED_SCRAPES_FOR_BLIND = 3
# A queue that is gone at the next look is ordinary batching.
_QUEUE_FOR_SATURATED = 5.0
_SATURATED_AFTER_REFUSAL = 10.0
_FAILURES_FOR_LOOP = 3
_LOG_LOAD_EXPIRES = 30.0


class _Age:
    """Seconds since a value last changed."""

    def __init__(self) -> None:
        self._value: object = self
        self._since = 0.0

    def of(self, value: object, now: float) -> float:
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since


class Vitals:
    def __init__(self, stuck_after: float = 300.0, stall_after: float = 60.0) -> None:
        self._stuck_after, self._stall_after = stuck_after, stall_after
        self.stuck_for: float | None = None
        self.stalled_for: float | None = None
        self.saturation: str | None = None
        self.blindness: str | None = None
        self.is_looping = False
        self._progress, self._work, self._queue = _Age(), _Age(), _Age()
        self._phase, self._unknown, self._logged_load = _Age(), _Age(), _Age()
        self._scraped_progress: tuple[float, ...] = ()
        self._refusals: int | None = None
        self._refused_at = float("-inf")
        self._served: tuple[int, float | None] = (0, None)
        self._unlogged_scrapes = 0

    def observe(self, fold: Fold, scrape: Scrape | None, scrape_hangs: bool, now: float) -> None:
        """Call it once the log's history has been read: what is over raises no alarm."""
        in_phase = self._phase.of((fold.starts, fold.phase), now)
        fold.life.stable |= fold.phase == "ready" and in_phase >= STABLE_AFTER
        self.is_looping = (
            fold.phase in ("failed", "loading")
            and fold.failures_in_a_row >= _FAILURES_FOR_LOOP
            and in_phase < STABLE_AFTER
        )
        waited = self._progress.of(fold.progress, now)
        self.stuck_for = waited if waited >= self._stuck_after else None
        self._scraped_progress = scrape.progress if scrape else self._scraped_progress
        # The metrics route of these engines is answered by the same loop that generates.
        has_work = self._has_work(fold, now) or scrape_hangs
        waited = self._work.of((has_work, fold.progress, self._scraped_progress), now)
        self.stalled_for = waited if has_work and waited >= self._stall_after else None
        self.saturation = self._saturation(fold, now)
        self.blindness = self._blindness(fold, scrape, now)

    def _has_work(self, fold: Fold, now: float) -> bool:
        life, backend = fold.life, BACKENDS.get(fold.backend or "")
        if backend and not backend.logs_going_idle:
            # Only a queue promises another line.
            is_old = self._logged_load.of(fold.progress, now) > _LOG_LOAD_EXPIRES
            if is_old and not life.logged_load.waiting:
                life.logged_load = CurrentLoad()
            return bool(life.scraped_load.running or life.load.waiting)
        return bool(life.load.running or life.load.waiting)

    def _saturation(self, fold: Fold, now: float) -> str | None:
        refusals = fold.faults.settled.get("overloaded", 0)
        if self._refusals is not None and refusals > self._refusals:
            self._refused_at = now
        self._refusals = refusals
        waiting = fold.life.load.waiting
        if self._queue.of(bool(waiting), now) >= _QUEUE_FOR_SATURATED and waiting:
            return f"serving, with {waiting} waiting in the queue"
        if now - self._refused_at < _SATURATED_AFTER_REFUSAL:
            return "serving, and turning requests away or setting them back"
        return None

    def _blindness(self, fold: Fold, scrape: Scrape | None, now: float) -> str | None:
        logged, served = self._served
        if fold.life.ended != logged:
            self._unlogged_scrapes = 0
        elif scrape and scrape.served is not None and served is not None:
            self._unlogged_scrapes += scrape.served > served
        self._served = (fold.life.ended, scrape.served if scrape else served)
        is_foreign = fold.unknown_lines >= UNKNOWN_LINES_FOR_BLIND
        if self._unknown.of(is_foreign, now) >= _BLIND_AFTER and is_foreign:
            if fold.backend is None:
                return "no line is from a known engine; name it with --backend"
            return "the log's latest lines are in no known format; has the engine been upgraded?"
        if self._unlogged_scrapes >= _UNLOGGED_SCRAPES_FOR_BLIND:
            return "the engine serves requests that its log does not show; check its log level"
        return None
