"""Which process serves a port, and which writes a log. All of them are started here."""

import shlex
import socket
import subprocess
import sys

import psutil
import pytest

from agent.host.machine import listening_host, server_on, writes_to
from tests.support.programs import free_port, wait_for

SERVER = """
import os, socket, sys, time
host, port, name = sys.argv[1:]
open("/proc/self/comm", "w").write(name)
listener = socket.create_server((host, int(port)))
if os.fork():
    print("up", file=sys.stderr, flush=True)
time.sleep(600)
"""


def serve(programs, host, port, name="engine"):
    server = programs.start(sys.executable, "-c", SERVER, host, port, name)
    server.says("up")
    return server.process.pid


def test_the_server_is_the_parent_of_the_workers_that_share_its_socket(programs):
    pid = serve(programs, "127.0.0.1", port := free_port())
    assert server_on(port).process.pid == pid


@pytest.mark.parametrize("name", ["docker-proxy", "pasta.avx2", "ssh"])
def test_a_forwarder_is_never_the_engine(programs, name):
    serve(programs, "127.0.0.1", port := free_port(), name)
    assert (server_on(port), listening_host(port)) == (None, "127.0.0.1")


def test_servers_on_other_local_addresses(programs):
    port = free_port()
    assert (listening_host(port), server_on(port)) == (None, None)
    third = serve(programs, "127.0.0.3", port)
    assert (listening_host(port), server_on(port, "127.0.0.1")) == ("127.0.0.3", None)
    second = serve(programs, "127.0.0.2", port)
    assert [server_on(port, f"127.0.0.{n}").process.pid for n in (2, 3)] == [second, third]


def test_an_ipv6_address():
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with listener:
        assert listening_host(listener.getsockname()[1]) == "::1"


@pytest.mark.parametrize(
    ("redirection", "verdict"),
    [
        ("> engine.log 2>&1", True),
        ("2>&1 | tee engine.log > /dev/null", True),
        ("3>> engine.log", True),
        ("> other.log 2>&1", False),
        ("< engine.log > /dev/null 2>&1", False),
        ("2>&1 | tee other.log > /dev/null", False),
        ("2>&1 | sort > engine.log", None),
    ],
)
def test_who_writes_a_log(programs, tmp_path, redirection, verdict):
    (log := tmp_path / "engine.log").touch()
    shell = programs.start("sh", "-c", f"sleep 600 {redirection}; :", cwd=tmp_path)
    engine = wait_for(lambda: [each for each in shell.descendants() if each.name() == "sleep"])[0]
    if "|" in redirection:
        reader = shlex.split(redirection.partition("|")[2])[0]
        wait_for(lambda: any(each.name() == reader for each in shell.descendants()))
    wait_for(lambda: writes_to(engine, log) is verdict)


def test_a_writer_that_has_not_reopened_after_a_rotation_is_still_the_writer(programs, tmp_path):
    with (log := tmp_path / "engine.log").open("w") as file:
        engine = programs.start("sleep", 600, stdout=file, stderr=subprocess.STDOUT)
    process = psutil.Process(engine.process.pid)
    log.rename(tmp_path / "engine.log.1")
    assert writes_to(process, log) is None
    log.touch()
    assert writes_to(process, log) is True
    engine.kill()
    assert writes_to(process, log) is None
