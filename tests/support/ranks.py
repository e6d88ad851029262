"""Four real torch.distributed ranks on gloo, of which rank 2 can misbehave.

Usage: python ranks.py FAULT STORE_FILE. It prints "placed" as each rank reaches its place.
"""

import os
import subprocess
import sys
import time

SECRET = "sk-" + "planted4711"
WORLD_SIZE = 4


def read_settings(key):
    time.sleep(600)


def find_best_plan(key):
    while True:
        pass


def load_weights(path):
    os.mkfifo(path)
    with open(path, "rb") as file:  # noqa: PTH123
        file.read()


def placed():
    print("placed", os.getpid(), file=sys.stderr, flush=True)


def run_rank(fault, store, rank):
    import torch
    import torch.distributed as dist

    is_odd = rank == 2
    if fault in ("never joins", "absent"):
        placed()
        if is_odd:
            read_settings(SECRET)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    dist.barrier()
    placed()
    if is_odd and fault == "spins":
        find_best_plan(SECRET)
    if is_odd and fault == "reads":
        load_weights(f"{store}.weights")
    if is_odd and fault == "stopped":
        time.sleep(600)
    dist.all_reduce(torch.ones(1))


def launch(fault, store):
    shared = {"WORLD_SIZE": str(WORLD_SIZE), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | shared | {"RANK": str(rank)})
        for rank in range(WORLD_SIZE)
        if (fault, rank) != ("absent", 2)
    ]
    for rank in ranks:
        rank.wait()


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank(*sys.argv[1:], int(os.environ["RANK"]))
    else:
        launch(*sys.argv[1:])
