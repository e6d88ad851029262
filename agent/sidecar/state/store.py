"""The one commit: the place in the log, the status and unsent reports are stored together."""

import re
import secrets
import socket
import sqlite3
import time
from pathlib import Path

from agent.analysis.traffic.slices import Slicer
from agent.reading.inputs import IncidentsReported
from agent.schema.report import REPORT_VERSION, Report
from agent.schema.status import LiveStatus
from agent.sidecar.settings import Settings
from agent.sidecar.state.checkpoint import Checkpoint, StateFile

# Reports can leave without being stored (a full disk, a power cut). Each start skips far
# ahead, so that no number is used twice.
_SEQUENCES_PER_START = 2**24


class StateStore:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file = StateFile(Path(settings.state_dir))
        stored = self._file.load()
        self.is_first_start = stored.checkpoint is None
        self.checkpoint = stored.checkpoint or Checkpoint(
            worker=default_id(), epoch=secrets.token_hex(8)
        )
        self.checkpoint.worker = settings.id or self.checkpoint.worker
        if not self.is_first_start:
            starts = self.checkpoint.sequence // _SEQUENCES_PER_START
            self.checkpoint.sequence = (starts + 1) * _SEQUENCES_PER_START
        # As JSON: results by their fingerprint, and reports by their sequence number.
        self.calibrations, self.unsent_reports = stored.calibrations, stored.outbox
        self.problem: str | None = None
        # Its slices are stored once they are in a report.
        self.slicer = Slicer()
        # The sidecar has been asked to stop, so the next report is its last.
        self.is_leaving = False

    def commit(self) -> None:
        try:
            self._file.commit(self.checkpoint, self.unsent_reports, self.calibrations)
            self.problem = None
        except (sqlite3.Error, OSError) as error:
            self.problem = (
                f"Cannot save state in {self._settings.state_dir}: {error}. "
                "The sidecar keeps its state in memory until it can."
            )

    def close(self) -> None:
        self._file.close()

    def next_report(self, status: LiveStatus) -> Report:
        checkpoint, engine = self.checkpoint, self.checkpoint.engine
        checkpoint.sequence += 1
        incidents = list(engine.faults.unreported.values())
        engine.apply(IncidentsReported())
        return Report(
            version=REPORT_VERSION,
            worker=checkpoint.worker,
            epoch=checkpoint.epoch,
            sequence=checkpoint.sequence,
            time=time.time(),
            status=status,
            histograms=engine.histograms,
            scraped_histograms=engine.scraped_histograms,
            incidents=incidents,
            interval=self._settings.interval,
            goodbye=self.is_leaving,
        )


def default_id() -> str:
    # Rented containers often share a host name.
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname())[:100]
    return f"{host}-{secrets.token_hex(3)}"
