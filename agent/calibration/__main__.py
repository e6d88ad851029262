"""The sidecar's calibration child: a plan on stdin, progress on stdout, a line of JSON each."""

import asyncio
import os
import sys
import threading

import msgspec

from agent.calibration.calibrate import calibrate
from agent.calibration.plan import Done, Plan, Progress


def _tell(progress: Progress) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(progress) + b"\n")
    sys.stdout.buffer.flush()


def _die_with_parent() -> None:
    """Load must not outlive the process that watches for other traffic."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=Plan)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _tell(Done(asyncio.run(calibrate(plan, _tell))))


if __name__ == "__main__":
    main()
