"""Finds the sidecars that run on this machine, since a second one takes any free port."""

import contextlib
import os
from pathlib import Path

from agent.host import sockets
from agent.host.discovery import processes
from agent.host.discovery.processes import ProcessTable
from agent.host.discovery.scan import searched_pids
from agent.net.addresses import Address

_MODULE = "agent.sidecar.main"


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
