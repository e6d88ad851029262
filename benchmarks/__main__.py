"""`make bench`. Name `speed` or `footprint` to run one part."""

import sys
import tempfile
from pathlib import Path

from benchmarks import footprint, speed

_PARTS = {"speed": speed.measure, "footprint": footprint.measure}

with tempfile.TemporaryDirectory() as folder:
    for part in sys.argv[1:] or _PARTS:
        for name, figure in _PARTS[part](Path(folder)):
            print(f"{name:55} {figure}", flush=True)
