"""Runs the probes of an engine on a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable

from agent.sidecar.collectors.schedule import ProbeResult, ProbeSchedule, ProbeTarget
from agent.sidecar.settings import Settings

# Most engines log a line for each probe, so they are asked less often than their process is.
_PROCESS_INTERVAL, _INTERVAL_IN_DOUBT = 1.0, 0.5
_MAX_UNTAKEN = 8


class Prober:
    def __init__(self, settings: Settings, api_key: str | None, wake: Callable[[], None]) -> None:
        # New results with their times, from the thread.
        self._results: deque[tuple[float, ProbeResult]] = deque(maxlen=_MAX_UNTAKEN)
        self._taken: ProbeResult | None = None
        self._log_shows_work = self._is_closed = False
        self.refreshes = 0
        self.sees_queue = False
        self._settings, self._api_key, self._wake = settings, api_key, wake
        self._target: ProbeTarget | None = None
        self._woken = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def latest_before(self, moment: float) -> ProbeResult | None:
        while self._results and self._results[0][0] <= moment:
            self._taken = self._results.popleft()[1]
        return self._taken

    def aim(self, target: ProbeTarget | None, *, log_shows_work: bool) -> None:
        self._log_shows_work = log_shows_work
        if target != self._target:
            self._target = target
            self._woken.set()

    def refresh(self) -> None:
        """Asks for a scrape at once."""
        self.refreshes += 1
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _run(self) -> None:
        schedule, latest = None, None
        while not self._is_closed:
            self._woken.clear()
            if (target := self._target) is None:
                schedule = None
            else:
                if schedule is None or schedule.target != target:
                    schedule = ProbeSchedule(target, self._settings, self._api_key)
                schedule.sees_queue = self.sees_queue
                probe = schedule.run_due(self._log_shows_work, self.refreshes)
                if probe is not None and probe != latest:
                    self._results.append((time.monotonic(), latest := probe))
                    self._wake()
            is_well = latest and latest.target == target and latest.scrape and not latest.problem
            interval = _PROCESS_INTERVAL if is_well else _INTERVAL_IN_DOUBT
            if not self._is_closed:
                self._woken.wait(min(interval, self._settings.scrape_interval) if target else None)
