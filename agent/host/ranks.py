"""Which rank of a distributed engine a process is."""

import re
from collections.abc import Sequence

from agent.host.discovery import processes
from agent.host.discovery.processes import ProcessTable

# VLLM::Worker_DP0_PP1_TP2   or   sglang::scheduler_DP0_TP2_EP2
_IN_TITLE = re.compile(r"_(DP|PP|PCP|TP)(\d{1,5})(?!\d)")
# VllmWorker-2   or   text-generation-server serve --rank 2   or   --local-rank=2
_IN_COMMAND = re.compile(r"(?:^\S*Worker[-_]|\s--(?:local[-_])?rank[= ])(\d{1,5})(?!\S)")
_ORDER = ("DP", "PP", "PCP", "TP")


def ranks_of(pids: Sequence[int], table: ProcessTable) -> dict[int, int]:
    """Return the rank of each process that has one. `pids` has parents first."""
    positions: dict[int, tuple[int, ...]] = {}
    for pid in pids:
        position = _position(pid)
        # A rank's children inherit its title and its environment.
        if position and all(positions.get(above) != position for above in table.ancestors(pid)):
            positions[pid] = position
    last = {pid: position[-1] for pid, position in positions.items()}
    if len(set(last.values())) == len(last):
        return last
    # With several kinds of parallelism, the engines number their ranks in this order.
    order = sorted(set(positions.values()))
    return {pid: order.index(position) for pid, position in positions.items()}


def world_size_of(pid: int) -> int | None:
    return _number(processes.environment(pid).get("WORLD_SIZE", ""))


def _position(pid: int) -> tuple[int, ...]:
    words = processes.command_line(pid)
    title = words[0].strip()
    if re.search(r"::(?:Worker|scheduler)", title) and (parts := dict(_IN_TITLE.findall(title))):
        return tuple(int(parts[name]) for name in _ORDER if name in parts)
    environment = processes.environment(pid)
    rank = _number(environment.get("RANK") or environment.get("LOCAL_RANK", ""))
    if found := _IN_COMMAND.search(" ".join(words).strip()):
        rank = int(found[1]) if rank is None else rank
    return () if rank is None else (rank,)


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) else None
