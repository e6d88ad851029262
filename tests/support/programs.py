"""Runs enginewatch as users do, and ends what it started."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

ENGINEWATCH = str(Path(sys.executable).with_name("enginewatch"))
TOKEN, ADMIN_TOKEN = "report-token-for-tests", "admin-token-for-tests"
# How long a test waits for a condition. A lower value makes failures show sooner.
PATIENCE = float(os.environ.get("TEST_PATIENCE", "60"))

http = requests.Session()
http.trust_env = False
http.headers["Connection"] = "close"


def wait_for(condition, patience=PATIENCE, explain=lambda: ""):
    """The condition's first true value."""
    began = time.monotonic()
    deadline = began + patience
    while True:
        with contextlib.suppress(requests.ConnectionError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still false after {patience} s. {explain()}"
        # Asking often for long would take the CPU from the programs that are being waited for.
        time.sleep(min(0.25, 0.02 + (time.monotonic() - began) / 10))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def outside_program(name, variable, how_to_install):
    path = os.environ.get(variable) or shutil.which(name)
    if path and os.access(path, os.X_OK):
        return path
    return lacking(f"needs {name} on PATH or in {variable}: {how_to_install}")


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Running:
    def __init__(self, command, environment, output, **options):
        self._out, self._err = output.with_suffix(".out"), output.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            self.process = subprocess.Popen(list(map(str, command)), env=environment, **options)
        self._seen = set()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def says(self, pattern):
        return wait_for(lambda: re.search(pattern, self.stderr), explain=lambda: self.stderr)

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [each for each in self._seen if is_alive(each)]

    def child(self, word):
        """The live descendant with this word in its command line."""

        def find():
            with contextlib.suppress(psutil.Error):
                return [each for each in self.descendants() if word in " ".join(each.cmdline())]

        return wait_for(find)[0]

    def stop(self):
        self.descendants()
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def kill(self):
        self.descendants()
        self.process.kill()
        self.process.wait()

    def end(self):
        self.kill()
        for each in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


class Sidecar(Running):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.says(r'serves http://[^ ]+:([0-9]+)/status')[1]}"

    def get(self, path, **options):
        return http.get(self.url + path, timeout=PATIENCE, **options)

    def status(self):
        return self.get("/status").json()

    def until(self, condition):
        return wait_for(
            lambda: condition(status := self.status()) and status,
            explain=lambda: f"{self.status()}\n{self.stderr}",
        )

    def until_health(self, state):
        return self.until(lambda status: status["health"]["state"] == state)


class Server(Running):
    @property
    def url(self):
        return self.says(r"dashboard at (https?://[^/]+)")[1]

    @property
    def generated_admin_token(self):
        return Path(self.says(r"sign in with the token in (\S+)\)")[1]).read_text().strip()

    @property
    def generated_report_token(self):
        return Path(self.says(r"ENGINEWATCH_TOKEN_FILE=(\S+)")[1]).read_text().strip()

    def get(self, path, token=ADMIN_TOKEN):
        return http.get(self.url + path, headers=bearer(token), timeout=PATIENCE)

    def until(self, worker, condition, patience=PATIENCE):
        def check():
            status = self.get(f"/api/v1/workers/{worker}").json().get("status")
            return status and condition(status) and status

        return wait_for(check, patience, lambda: self.get(f"/api/v1/workers/{worker}").text)


class Programs:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        own = ("ENGINEWATCH_", "STATE_DIRECTORY", "OTEL_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(own)}
        self.environment.update(XDG_STATE_HOME=str(folder / "xdg"), COLUMNS="100", NO_COLOR="1")
        # Other engines on this machine are none of a test's business.
        self.environment["ENGINEWATCH_DISCOVER_ROOT"] = str(os.getpid())

    def run(self, *arguments, env=None, **options):
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        return subprocess.run(
            [ENGINEWATCH, *map(str, arguments)],
            env={**self.environment, **(env or {})},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            **options,
        )

    def start(self, *command, env=None, kind=Running, **options):
        output = self.folder / f"program-{len(self.started)}"
        self.started.append(kind(command, {**self.environment, **(env or {})}, output, **options))
        return self.started[-1]

    def sidecar(self, *arguments, env=None, **options):
        """It reads logs only, unless told otherwise: a log's port may be anyone's here."""
        defaults = {
            "ENGINEWATCH_ENGINE_URL": "none",
            "ENGINEWATCH_LISTEN": "127.0.0.1:0",
            "ENGINEWATCH_TOKEN": TOKEN,
            "ENGINEWATCH_INTERVAL": "0.3",
            "ENGINEWATCH_STATE_DIR": str(self.folder / "state"),
        }
        env = {**defaults, **(env or {})}
        return self.start(ENGINEWATCH, "run", *arguments, env=env, kind=Sidecar, **options)

    def server(self, *options, port=0, env=None):
        if env is None:
            env = {"ENGINEWATCH_TOKEN": TOKEN, "ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
        arguments = ("--listen", f"127.0.0.1:{port}", "--db", self.folder / "server.db")
        return self.start(ENGINEWATCH, "server", *arguments, *options, env=env, kind=Server)
