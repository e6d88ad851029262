"""The collector of a hung engine's stacks."""

import os

import psutil

from agent.schema.hang import Hang
from agent.sidecar.collectors.collector import Collector, Focus

_INTERVAL_WHILE_HUNG = 15.0
_INTERVAL_WHILE_WELL = 3600.0


class HangCollector(Collector[Hang]):
    name = "hang"
    is_awaited = False

    def collect(self, focus: Focus) -> Hang | None:
        if not focus.is_hung:
            return None
        # Most sidecars never need these, so they cost no memory until one does.
        from agent.host.discovery.roots import engine_roots
        from agent.host.stacks import read_hang

        settings = self.settings
        if settings.supervised:
            return read_hang(child.pid for child in psutil.Process(os.getppid()).children())
        is_running = focus.process is not None and focus.process.is_running()
        server = focus.process.pid if focus.process and is_running else None
        return read_hang(engine_roots(server, settings.logs, settings.journal, settings.process))

    def interval(self, focus: Focus) -> float:
        return _INTERVAL_WHILE_HUNG if focus.is_hung else _INTERVAL_WHILE_WELL
