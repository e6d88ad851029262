"""`run --all` beside processes that only have an engine's command line and socket."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.logs import append, tgi_start
from tests.support.programs import free_port, wait_for

FIND_THEM = {"ENGINEWATCH_ENGINE_URL": ""}
# At SIGTERM it closes its port, and then takes its time to exit.
SLOW_TO_EXIT = """
import os, signal, socket, sys, time
listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])), reuse_port=True)
signal.signal(signal.SIGTERM, lambda *_: listener.close())
open(os.environ["READY"], "w").close()
time.sleep(600)
"""


def start_engine(programs, port, log_name="engine.log"):
    (script := programs.folder / "text-generation-launcher").write_text(SLOW_TO_EXIT)
    ready, log = programs.folder / f"ready-{len(programs.started)}", programs.folder / log_name
    append(log, tgi_start(port))
    with log.open("a") as output:
        command = (sys.executable, "-S", script, "--port", port)
        engine = programs.start(*command, env={"READY": str(ready)}, stdout=output, stderr=output)
    wait_for(ready.exists)
    return engine


def workers_of(sidecar):
    return {status["id"]: status for status in sidecar.status()["workers"]}


@pytest.mark.parametrize("closes_its_port", [True, False])
def test_an_engine_that_restarts_before_it_has_exited_stays_one_worker(programs, closes_its_port):
    old = start_engine(programs, port := free_port())
    sidecar = programs.sidecar("--all", "--id", "host", env=FIND_THEM)
    wait_for(lambda: workers_of(sidecar))
    if closes_its_port:
        old.process.send_signal(signal.SIGTERM)
    start_engine(programs, port)
    # The scan that finds this one has seen both of the others.
    start_engine(programs, other := free_port(), "other.log")
    workers = wait_for(lambda: f"host-tgi-{other}" in (found := workers_of(sidecar)) and found)
    assert workers.keys() == {f"host-tgi-{port}", f"host-tgi-{other}"}


def test_an_engine_that_returns_on_another_port_leaves_no_second_worker(programs):
    old = start_engine(programs, free_port())
    sidecar = programs.sidecar("--all", "--id", "host", env=FIND_THEM)
    wait_for(lambda: workers_of(sidecar))
    old.kill()
    start_engine(programs, port := free_port())
    wait_for(lambda: workers_of(sidecar).keys() == {f"host-tgi-{port}"})


def test_a_new_engine_is_watched_on_a_full_disk(programs):
    (disk := programs.folder / "state").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=32", "none", disk]
    if os.geteuid() or subprocess.run(mount).returncode:
        pytest.skip("needs to mount a small file system, as root")
    try:
        sidecar = programs.sidecar("--all", "--id", "host", env=FIND_THEM)
        assert workers_of(sidecar) == {}
        fill = "cat /dev/zero > filler; for n in $(seq 32); do touch filler-$n; done"
        subprocess.run(fill, shell=True, cwd=disk, capture_output=True)
        start_engine(programs, port := free_port())
        name = f"host-tgi-{port}"
        wait_for(lambda: "Cannot save state" in str(workers_of(sidecar).get(name)))
        for filler in disk.glob("filler*"):
            filler.unlink()
        wait_for(lambda: workers_of(sidecar)[name]["warnings"] == [])
        wait_for((disk / f"engines/tgi-{port}/engine.json").exists)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
