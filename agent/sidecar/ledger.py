"""The one commit: position, status and report are stored together, and only then shown or sent."""

import re
import secrets
import socket
import sqlite3
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.core.report import REPORT_VERSION, Report
from agent.core.status import LiveStatus
from agent.sidecar.checkpoint import Checkpoint, StateFile
from agent.sidecar.outbox import Outbox
from agent.sidecar.reporter import Reporter
from agent.sidecar.settings import Settings

# Reports can leave without being stored (a full disk, a power cut). Each start skips far
# ahead, so that no number is used twice.
_SEQUENCES_PER_START = 2**24


class Ledger:
    def __init__(
        self, settings: Settings, reporter: Reporter | None, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._reporter = settings, reporter
        self._file = StateFile(Path(settings.state_dir))
        stored = self._file.load(warn)
        self.is_first_start = stored.checkpoint is None
        self.checkpoint = stored.checkpoint or Checkpoint(
            worker=_default_id(), epoch=secrets.token_hex(8)
        )
        self.checkpoint.worker = settings.id or self.checkpoint.worker
        if not self.is_first_start:
            starts = self.checkpoint.sequence // _SEQUENCES_PER_START
            self.checkpoint.sequence = (starts + 1) * _SEQUENCES_PER_START
        self.stored_calibrations = stored.calibrations
        self.outbox = Outbox(stored.outbox)
        self._disk_problem: str | None = None

    @property
    def problems(self) -> list[str]:
        found = (self._disk_problem, self._reporter and self._reporter.problem)
        return [problem for problem in found if problem]

    def stamp_incidents(self, *, historical: bool) -> None:
        for incident in self.checkpoint.fold.faults.unreported.values():
            if incident.time is None:
                incident.time, incident.historical = time.time(), historical

    def commit(self, calibrations: Mapping[str, bytes], report: LiveStatus | None) -> None:
        self.stamp_incidents(historical=False)
        if self._reporter is not None:
            self.outbox.confirm(self._reporter.delivered)
            if report is not None:
                self.outbox.add(self.next_report(report))
        try:
            self._file.commit(self.checkpoint, self.outbox.reports, calibrations)
            self._disk_problem = None
        except (sqlite3.Error, OSError) as error:
            self._disk_problem = (
                f"cannot save state in {self._settings.state_dir} ({error}); going on from memory."
            )
        if self._reporter is not None:
            self._reporter.offer(self.outbox.reports)

    def close(self, calibrations: Mapping[str, bytes], send_for: float) -> None:
        if self._reporter is not None:
            self._reporter.flush(send_for)
            self.commit(calibrations, None)
        self._file.close()

    def next_report(self, status: LiveStatus) -> Report:
        checkpoint = self.checkpoint
        checkpoint.sequence += 1
        return Report(
            version=REPORT_VERSION,
            worker=checkpoint.worker,
            epoch=checkpoint.epoch,
            sequence=checkpoint.sequence,
            time=time.time(),
            status=status,
            histograms=checkpoint.fold.histograms,
            scraped_histograms=checkpoint.fold.scraped_histograms,
            incidents=checkpoint.fold.faults.take_unreported(),
            interval=self._settings.interval,
        )


def _default_id() -> str:
    # Rented containers often share a host name.
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname())[:100]
    return f"{host}-{secrets.token_hex(3)}"
