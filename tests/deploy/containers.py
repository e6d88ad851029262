"""Runs a manifest's containers without a container engine.

They share a network namespace that has loopback alone, so their own ports and 0.0.0.0 reach nothing
else. Each is process 1, without root, on a read-only copy of this machine's files.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.programs import ENGINEWATCH, lacking, outside_program

DEPLOY = Path(__file__).parents[2] / "deploy"
_INSTRUCTIONS = dict(
    re.findall(r"^([A-Z]+) (.*)", (DEPLOY / "Containerfile").read_text(), re.MULTILINE)
)
ENTRYPOINT = json.loads(_INSTRUCTIONS["ENTRYPOINT"])
_IMAGE_ENVIRONMENT = dict(each.split("=") for each in shlex.split(_INSTRUCTIONS["ENV"]))
_USER = _INSTRUCTIONS["USER"].partition(":")[0]


class Network:
    def __init__(self, programs):
        self._programs, self._folder = programs, programs.folder
        self._bwrap = outside_program("bwrap", "BWRAP", "apt-get install bubblewrap iproute2 curl")
        if subprocess.run(["unshare", "-rn", "true"]).returncode:
            lacking("needs user and network namespaces")
        script = "ip link set lo up && echo up >&2 && exec sleep 600"
        holder = programs.start("unshare", "-rn", "sh", "-c", script)
        holder.says("up")
        self._enter = [
            "nsenter",
            "-U",
            "-n",
            "--preserve-credentials",
            "-t",
            str(holder.process.pid),
        ]

    def start(self, command, environment, mounts, tools=""):
        """`mounts` are each a volume's name, its path and whether it is read-only."""
        sandbox = (
            f"--ro-bind / / --dev /dev --proc /proc --unshare-user --uid {_USER} --unshare-pid"
        )
        sandbox += " --as-pid-1 --die-with-parent --tmpfs /var/lib --tmpfs /var/log"
        sandbox += " --clearenv"
        arguments = sandbox.split()
        for name, path, is_read_only in mounts:
            (volume := self._folder / name).mkdir(exist_ok=True)
            arguments += ["--ro-bind" if is_read_only else "--bind", volume, path]
        path = f"{tools}:{Path(ENGINEWATCH).parent}:{os.defpath}"
        paths = {"PATH": path, "PYTHONPATH": str(DEPLOY.parent)}
        for name, value in {**_IMAGE_ENVIRONMENT, **paths, **environment}.items():
            arguments += ["--setenv", name, value]
        arguments += ["--remount-ro", "/var/lib", "--remount-ro", "/var/log"]
        return self._programs.start(*self._enter, self._bwrap, *arguments, *command)

    def get(self, url, token=""):
        """The body of a successful reply, or None."""
        curl = ["curl", "-sf", "--noproxy", "*", "-H", f"Authorization: Bearer {token}", url]
        done = subprocess.run([*self._enter, *curl], capture_output=True, text=True)
        return None if done.returncode else done.stdout or "(empty)"


def stop_as_a_runtime_does(container):
    """Sends SIGTERM to its process 1, and returns the exit status."""
    (first,) = [each for each in container.descendants() if each.ppid() == container.process.pid]
    first.terminate()
    return container.process.wait()
