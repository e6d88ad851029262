"""Reads where processes are, a few times and without pausing them. It never reads a variable."""

import contextlib
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil

from agent.analysis.hangs.explain import explain_hang
from agent.analysis.hangs.processes import Look, Observed, Stack
from agent.host.discovery.processes import ProcessTable
from agent.host.ranks import ranks_of, world_size_of
from agent.schema.hang import Frame, Hang

_LOOKS = 3
_BETWEEN_LOOKS = 0.5
_DUMP_LIMIT = 3.0
# No dump begins later than this, however many processes there are.
_TIME_LIMIT = 7.0
_DUMPS_AT_ONCE = 4
_MAX_PROCESSES = 128
_MAX_NAME = 120
# /opt/venv/lib/python3.12/site-packages/vllm/v1/engine/core.py   or   /usr/lib/python3.12/ssl.py
_IN_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/(.+)")
_NOT_PERMITTED = (
    "The Python stacks could not be read, so only the threads' states are known. Run enginewatch "
    "as root or with CAP_SYS_PTRACE, or as the engine's user where kernel.yama.ptrace_scope is 0."
)
_UNREADABLE = "py-spy could not read the Python stacks of some processes."
_NO_PY_SPY = "py-spy is not installed, so only the threads' states are known."


class _Frame(msgspec.Struct):
    name: str
    filename: str
    short_filename: str | None
    line: int


class _Thread(msgspec.Struct):
    thread_name: str | None
    os_thread_id: int | None
    frames: list[_Frame]


def read_hang(roots: Iterable[int]) -> Hang | None:
    """Explain where these processes and their descendants are. Return None if all have ended."""
    table = ProcessTable()
    own = set(table.tree(os.getpid()))
    found = dict.fromkeys(pid for root in roots for pid in table.tree(root) if pid not in own)
    pids = sorted(found, key=lambda pid: len(list(table.ancestors(pid))))
    ranks = ranks_of(pids, table)
    pids = sorted(pids, key=lambda pid: pid not in ranks)[:_MAX_PROCESSES]
    deadline = time.monotonic() + _TIME_LIMIT
    watchers = [_Watcher(pid, deadline) for pid in pids]
    with ThreadPoolExecutor(_DUMPS_AT_ONCE) as pool:
        for look in range(_LOOKS):
            time.sleep(_BETWEEN_LOOKS if look else 0)
            list(pool.map(_Watcher.look, watchers))
    observed = [
        watcher.observed(table, ranks.get(watcher.pid)) for watcher in watchers if watcher.looks
    ]
    if not observed:
        return None
    hang = explain_hang(observed, round(time.time(), 3))
    hang.note = next((watcher.problem for watcher in watchers if watcher.problem), None)
    return hang


class _Watcher:
    """Looks at one process."""

    def __init__(self, pid: int, deadline: float) -> None:
        self.pid = pid
        self.looks: list[Look] = []
        self._deadline = deadline
        self._failure: str | None = None
        # At each look: the time, the CPU seconds used, and the bytes read and written.
        self._totals: list[tuple[float, float, int]] = []

    @property
    def problem(self) -> str | None:
        """Why it has no stacks. One read may fail, since the process is not paused."""
        return None if any(look.stacks for look in self.looks) else self._failure

    def look(self) -> None:
        with contextlib.suppress(OSError, psutil.Error):  # it has ended
            states = _thread_states(self.pid)
            self._totals.append(_totals(psutil.Process(self.pid)))
            self.looks.append(Look(states, self._stacks()))

    def observed(self, table: ProcessTable, rank: int | None) -> Observed:
        first, last = self._totals[0], self._totals[-1]
        seconds, used, moved = (after - before for before, after in zip(first, last, strict=True))
        return Observed(
            pid=self.pid,
            name=table.processes[self.pid].name,
            looks=self.looks,
            cores=used / seconds if seconds else 0,
            bytes_per_second=moved / seconds if seconds else 0,
            rank=rank,
            world_size=world_size_of(self.pid),
            kernel_function=_kernel_function(self.pid),
            has_children=bool(table.children.get(self.pid)),
        )

    def _stacks(self) -> tuple[Stack, ...]:
        try:
            is_python = "python" in Path(f"/proc/{self.pid}/exe").readlink().name
        except PermissionError:
            self._failure = _NOT_PERMITTED
            return ()
        if not is_python or time.monotonic() > self._deadline:
            return ()
        program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
        command = [program, "dump", "--nonblocking", "--json", "--pid", str(self.pid)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_DUMP_LIMIT, check=True)
            threads = msgspec.json.decode(done.stdout, type=list[_Thread])
        except FileNotFoundError:
            self._failure = _NO_PY_SPY
        except subprocess.CalledProcessError as error:
            is_refused = re.search(rb"(?i)permission|not permitted", error.stderr)
            self._failure = _NOT_PERMITTED if is_refused else _UNREADABLE
        except (subprocess.TimeoutExpired, msgspec.DecodeError):
            self._failure = _UNREADABLE
        else:
            threads.sort(key=lambda t: t.os_thread_id != self.pid and t.thread_name != "MainThread")
            return tuple(tuple(map(_frame, thread.frames)) for thread in threads)
        return ()


def _frame(frame: _Frame) -> Frame:
    """Leave out the folders above the package, which may name a user or a customer."""
    in_library = _IN_LIBRARY.fullmatch(frame.filename)
    file = in_library[1] if in_library else frame.short_filename or frame.filename
    file = file.rpartition("/")[2] if file.startswith("/") else file
    return Frame(file[-_MAX_NAME:], frame.line, frame.name.rpartition(".")[2][:_MAX_NAME])


def _thread_states(pid: int) -> str:
    states = ""
    for thread in sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda t: t.name != str(pid)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            states += (thread / "stat").read_bytes().rpartition(b") ")[2][:1].decode()
    return states


def _totals(process: psutil.Process) -> tuple[float, float, int]:
    # The times of its finished children count, since a build is many short programs.
    used = sum(process.cpu_times()[:4])
    moved = 0
    with contextlib.suppress(psutil.AccessDenied, OSError):
        io = process.io_counters()
        # A mapped file is read without any call, and a network file system without any disk.
        moved = io.read_bytes + io.read_chars + io.write_chars
    return time.monotonic(), used, moved


def _kernel_function(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        name = Path(f"/proc/{pid}/wchan").read_text()
        return name if name.isidentifier() else None
    return None
