import contextlib
import json
import re
import shutil
import socket
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.support.logs import append, tgi_start
from tests.support.programs import ADMIN_TOKEN, ENGINEWATCH, PATIENCE, TOKEN, http, outside_program

pytestmark = pytest.mark.slow

SYSTEMD = Path(__file__).parents[2] / "systemd"
UNITS = {
    "enginewatch-all.service": "enginewatch-all.service",
    "enginewatch@.service": "enginewatch@chat.service",
    "enginewatch-server.service": "enginewatch-server.service",
}


def analyze(*arguments):
    program = outside_program("systemd-analyze", "SYSTEMD_ANALYZE", "apt-get install systemd")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_is_valid_and_hardened(tmp_path, name):
    text = (SYSTEMD / name).read_text().replace("/opt/enginewatch/bin/enginewatch", ENGINEWATCH)
    (unit := tmp_path / UNITS[name]).write_text(text)
    verified = analyze("verify", unit)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    report = analyze("security", "--offline=true", unit).stdout
    limit = 3.5 if name == "enginewatch-all.service" else 3.0  # that one has two capabilities
    assert float(re.search(r"Overall exposure level for \S+ (\d+\.\d)", report)[1]) <= limit


@pytest.mark.parametrize("name", ["enginewatch-all.service", "enginewatch@.service"])
def test_systemd_lets_a_sidecar_open_a_gpu_whose_driver_loads_late(tmp_path, name):
    """A list of allowed devices is resolved at the start. ProtectClock, for one, implies a list."""
    unit = shutil.copy(SYSTEMD / name, tmp_path / UNITS[name])
    report = json.loads(analyze("security", "--offline=true", "--json=short", unit).stdout)
    verdicts = {row["name"]: row for row in report}
    assert not verdicts["PrivateDevices="]["set"]
    assert verdicts["DeviceAllow="]["description"] == "Service has no device ACL"


def environment_with_credentials(name, secrets, folder):
    """The unit's environment, with its credentials loaded into a folder.

    Of the specifiers, only %n is expanded: systemd 249 has no %d for that folder.
    """
    environment = {}
    for line in (SYSTEMD / name).read_text().splitlines():
        setting, _, value = line.partition("=")
        if setting == "LoadCredential":
            credential, _, source = value.partition(":")
            (folder / credential).write_text(secrets[source])
        elif setting == "Environment":
            variable, _, text = value.partition("=")
            environment[variable] = text.replace("/run/credentials/%n", str(folder))
    return environment


@pytest.mark.parametrize("name", ["enginewatch-all.service", "enginewatch@.service"])
def test_the_units_credentials_let_a_sidecar_report_to_the_server(programs, tmp_path_factory, name):
    secrets = {"/etc/enginewatch/token": TOKEN, "/etc/enginewatch/admin-token": ADMIN_TOKEN}

    def environment_of(unit):
        return environment_with_credentials(unit, secrets, tmp_path_factory.mktemp("credentials"))

    server = programs.server(env=environment_of("enginewatch-server.service"))
    log = programs.folder / "engine.log"
    append(log, tgi_start())
    options = ("--log", log, "--id", "gpu-1", "--control-url", server.url)
    programs.sidecar(*options, env={"ENGINEWATCH_TOKEN": "", **environment_of(name)})
    server.until("gpu-1", lambda status: status["phase"] == "ready")


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path_factory):
    """A real notify socket, and the environment that systemd would give."""
    name = str(tmp_path_factory.mktemp("run") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name if request.param == "path" else f"\0{name}")
        listener.settimeout(PATIENCE)
        address = name if request.param == "path" else f"@{name}"
        yield listener, {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}


def until(listener, wanted):
    """What came before it."""
    return list(iter(lambda: listener.recv(4096).decode(), wanted))


def test_the_sidecar_s_example_notifies_and_a_stuck_loop_feeds_no_watchdog(
    programs, manager, tmp_path
):
    (listener, environment), log = manager, tmp_path / "engine.log"
    append(log, tgi_start())
    config = ("--config", SYSTEMD / "engine.toml", "--control-url", programs.server().url)
    sidecar = programs.sidecar(*config, "--log", log, env=environment)
    assert until(listener, "READY=1") == []
    until(listener, "STATUS=ok")
    assert [listener.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    # The loop's next commit waits for this lock, while the other threads go on.
    with contextlib.closing(sqlite3.connect(tmp_path / "state/state.db")) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        listener.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                listener.recv(99)
        assert sidecar.get("/status").ok
    listener.settimeout(PATIENCE)
    until(listener, "WATCHDOG=1")
    sidecar.process.terminate()
    until(listener, "STOPPING=1")


def test_the_server_s_example_is_ready_only_when_it_answers(programs, manager):
    listener, environment = manager
    server = programs.server("--config", SYSTEMD / "server.toml", env=environment)
    assert until(listener, "READY=1") == []
    assert http.get(f"{server.url}/healthz").ok
    assert [listener.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    server.process.terminate()
    until(listener, "STOPPING=1")


def test_an_engine_cannot_speak_for_the_service(programs, manager):
    sidecar = programs.sidecar("--", "env", env=manager[1])
    sidecar.process.wait()
    assert ("PATH=" in sidecar.stdout, "NOTIFY_SOCKET" in sidecar.stdout) == (True, False)
