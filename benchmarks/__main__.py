"""`make bench`. Name parts to run only those."""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    accounts,
    advice,
    capacity,
    fleet,
    footprint,
    knees,
    latency_limits,
    many_engines,
    many_slots,
    month,
    outages,
    peers,
    published,
    recent_means,
    speed,
)

_PARTS = {
    "speed": speed.measure,
    "footprint": footprint.measure,
    "many-engines": many_engines.measure,
    "peers": peers.measure,
    "knees": knees.measure,
    "capacity": capacity.measure,
    "published": published.measure,
    "many-slots": many_slots.measure,
    "advice": advice.measure,
    "latency-limits": latency_limits.measure,
    "recent-means": recent_means.measure,
    "outages": outages.measure,
    "fleet": fleet.measure,
    "accounts": accounts.measure,
    "month": month.measure,
}

with tempfile.TemporaryDirectory() as folder:
    for part in sys.argv[1:] or _PARTS:
        for name, figure in _PARTS[part](Path(folder)):
            print(f"{name:55} {figure}", flush=True)
