"""A simulated rank of a worker that hangs. It waits until its standard input is closed."""

import ctypes
import os
import sys

_PR_SET_PTRACER = 0x59616D61
_ANY_PROCESS = ctypes.c_ulong(-1)


def load_weights() -> None:
    sys.stdin.read()


def all_reduce() -> None:
    sys.stdin.read()


def get_output() -> None:
    sys.stdin.read()


if __name__ == "__main__":
    place = {each.__name__: each for each in (load_weights, all_reduce, get_output)}[sys.argv[1]]
    # A rank that hangs at the start is found by its log. As a child of the one process that has
    # all the simulated engines, it would count as part of each.
    if place is not get_output and os.fork():
        sys.exit()
    # Many systems let only a process's ancestors read its stack, unless it allows others.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS)
    place()
