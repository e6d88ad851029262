"""Finds the sidecars that run on this machine, since a second one takes any free port."""

import contextlib
import os
from pathlib import Path

from agent.core.network import Address
from agent.discovery import processes
from agent.discovery.processes import ProcessTable
from agent.discovery.scan import searched_pids
from agent.hardware import sockets

_MODULE = "agent.cli.sidecar_process"


def sidecar_urls() -> list[str]:
    """The addresses of this user's own, oldest first. They may be sent this user's token."""
    table = ProcessTable()
    listeners = sockets.listeners()
    urls: list[str] = []
    for pid in sorted(searched_pids(table), key=lambda pid: table.processes[pid].started):
        if _MODULE in processes.command_line(pid)[:4]:
            with contextlib.suppress(OSError):
                is_ours = Path(f"/proc/{pid}").stat().st_uid == os.getuid()
                held = sockets.socket_inodes(pid) if is_ours else {}
                own = (listener for listener in listeners if listener.inode in held)
                urls += (Address(sockets.local_host(each), each.port).url for each in own)
    return urls
