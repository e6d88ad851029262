"""A simulated rank of the demo's stuck worker. It waits until its standard input is closed."""

import ctypes
import os
import sys

_PR_SET_PTRACER = 0x59616D61
_ANY_PROCESS = ctypes.c_ulong(-1)


def load_weights() -> None:
    sys.stdin.read()


def all_reduce() -> None:
    sys.stdin.read()


if __name__ == "__main__":
    # All the simulated engines run in the demo's process, so its children would count as theirs.
    if os.fork():
        sys.exit()
    # Many systems let only a process's ancestors read its stack, unless it allows others.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS)
    if os.environ["RANK"] == "1":
        load_weights()
    else:
        all_reduce()
