"""The processes that remain when the engine's command has ended.

They may be the engine itself, if a script started it without `exec`, or workers that hold GPU
memory. The command leads a session of its own, so they are found by that.
"""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

_POLL = 0.1
_NAME_AFTER = 2.0
_KILL_WAIT = 2.0


class _Process(NamedTuple):
    pid: int
    name: str
    parent: int
    session: int
    ignores_sigint: bool

    def __str__(self) -> str:
        return f"{self.name} (process {self.pid})"


class Survivors:
    def __init__(self, session: int, pause: Callable[[float], object]) -> None:
        """`pause` waits for at most so many seconds, and keeps their output flowing meanwhile."""
        self._session = session
        self._pause = pause
        self._signalled: set[int] = set()

    def wait(self, seconds: float, each_poll: Callable[[], None] = lambda: None) -> bool:
        """True once they have all ended."""
        deadline = time.monotonic() + seconds
        while self._alive():
            each_poll()
            if (now := time.monotonic()) >= deadline:
                return False
            while (left := min(now + _POLL, deadline) - time.monotonic()) > 0:
                self._pause(left)
        return True

    def stop(self, seconds: float, *, have_had_sigint: bool = False) -> None:
        """Asks them to stop, and kills those that have not after so many seconds."""
        terminate = partial(self._terminate_orphans, have_had_sigint)
        if self.wait(min(_NAME_AFTER, seconds), terminate):
            return
        if seconds > _NAME_AFTER:
            logger.info("Waiting up to %g s for %s to stop.", seconds, self._names())
            if self.wait(seconds - _NAME_AFTER, terminate):
                return
        logger.warning("Killing %s, which did not stop within %g s.", self._names(), seconds)
        if not self.wait(_KILL_WAIT, self._kill):
            logger.warning("Could not kill %s, which may still hold GPU memory.", self._names())

    def _terminate_orphans(self, have_had_sigint: bool) -> None:
        """Each gets one signal, and only when its parent is gone.

        To finish its requests, an engine needs its workers, and the `tee` that it writes to.
        """
        alive = self._alive()
        pids = {each.pid for each in alive}
        outputs = {link for each in alive for link in _links(each.pid, 1, 2)}
        for each in alive:
            is_fed = any(link[:5] == "pipe:" and link in outputs for link in _links(each.pid, 0))
            has_heard = each.pid in self._signalled or (have_had_sigint and not each.ignores_sigint)
            if not (each.parent in pids or is_fed or has_heard):
                self._signalled.add(each.pid)
                _send(each.pid, signal.SIGTERM)

    def _kill(self) -> None:
        for each in self._alive():
            _send(each.pid, signal.SIGKILL)

    def name_detached(self, output: int) -> None:
        """One that has left the session may be a daemon that is meant to stay, so it is spared."""
        pipe = f"pipe:[{os.fstat(output).st_ino}]"
        for each in _processes():
            if each.session != self._session and pipe in _links(each.pid, 1, 2):
                logger.warning("The engine has left %s running, which may hold GPU memory.", each)

    def _alive(self) -> list[_Process]:
        return [each for each in _processes() if each.session == self._session]

    def _names(self) -> str:
        return ", ".join(map(str, self._alive()))


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _links(pid: int, *descriptors: int) -> Iterator[str]:
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            yield str(Path(f"/proc/{pid}/fd/{descriptor}").readlink())


def _processes() -> Iterator[_Process]:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            head, _, rest = (folder / "stat").read_text(errors="replace").rpartition(") ")
            fields = rest.split()
            # A process whose first thread has ended shows as a zombie while the others run.
            if fields[0] not in "ZX" or int(fields[17]) > 1:
                ignores = bool(int(fields[30]) & 1 << (signal.SIGINT - 1))
                name, parent, session = head.partition("(")[2], int(fields[1]), int(fields[3])
                yield _Process(int(folder.name), name, parent, session, ignores)
