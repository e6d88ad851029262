"""How long an engine's threads wait for a CPU, which is what a busy neighbour or a quota costs."""

import contextlib
from pathlib import Path

import psutil

from agent.analysis.traffic.interval import Mean

# Finding a process's descendants reads the whole process table.
_READS_PER_SEARCH = 12


class CpuWait:
    def __init__(self) -> None:
        self._process: psutil.Process | None = None
        self._pids: list[int] = []
        self._reads = 0
        # By thread: the seconds that it has run, and that it has waited to run.
        self._seconds: dict[str, tuple[float, float]] = {}

    def skip(self) -> None:
        """An idle engine is not worth reading, and its next reading begins afresh."""
        self._seconds = {}

    def read(self, process: psutil.Process | None) -> Mean:
        """Since the last reading. It is empty if the process or the kernel's figures are hidden."""
        if process is None:
            return Mean()
        if process != self._process or self._reads % _READS_PER_SEARCH == 0:
            self._process = process
            self._pids = [process.pid]
            with contextlib.suppress(psutil.Error):
                self._pids += [child.pid for child in process.children(recursive=True)]
        self._reads += 1
        before, self._seconds = self._seconds, {}
        for pid in self._pids:
            with contextlib.suppress(OSError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with contextlib.suppress(OSError, ValueError):
                        ran, waited, _ = map(int, (thread / "schedstat").read_bytes().split())
                        self._seconds[thread.name] = (ran / 1e9, waited / 1e9)
        gains = [
            (ran - before[thread][0], waited - before[thread][1])
            for thread, (ran, waited) in self._seconds.items()
            if thread in before
        ]
        return Mean.of(sum(map(sum, gains)), sum(waited for _, waited in gains))
