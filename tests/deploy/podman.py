"""A real Podman on a host of its own: private mount, network and PID namespaces.

The host's network has loopback alone. Its mounts, networks and processes all end with its process
1, which ends with the test, so nothing is left behind even if the test is killed.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.programs import PATIENCE, Running, outside_program, wait_for

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_NEW_NETWORK_NAMESPACE = 0x40000000
_NAMESPACES = ("--mount", "--net", "--pid")
_TRIAL = """
mkdir lower upper work
mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work lower
"""
_BOOT = """
for folder in /run /dev/shm /var/lib /var/log /var/tmp; do mount -t tmpfs tmpfs $folder; done
ip link set lo up
echo up >&2
exec cat
"""
_JOURNALD = "/lib/systemd/systemd-journald"
# By default, journald would read the kernel's log and switch its auditing on.
_START_JOURNAL = """
mkdir -p /run/systemd/journald.conf.d
printf '%s\\n' [Journal] Storage=volatile ReadKMsg=no Audit= > /run/systemd/journald.conf.d/own.conf
exec "$0"
"""
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
default_sysctls = []
log_driver = "k8s-file"
[engine]
# crun refuses a machine that has both versions of cgroups.
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
conmon_path = [{conmon}]
"""
_STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = {root}
runroot = {runroot}
[storage.options]
additionalimagestores = {stores}
"""


def require_containers():
    """Skip the test on a machine that cannot run containers, also in CI. Return Podman's path."""
    if os.geteuid() != 0:
        pytest.skip("running containers needs root")
    with tempfile.TemporaryDirectory() as folder:
        trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "sh", "-ec", _TRIAL]
        done = subprocess.run(trial, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(
            f"running containers needs namespaces and overlay mounts: {done.stderr.strip()}"
        )
    members = (*_CONTROL_GROUPS.glob("cgroup.procs"), *_CONTROL_GROUPS.glob("*/cgroup.procs"))
    if not any(os.access(path, os.W_OK) for path in members):
        pytest.skip("running containers needs control groups that can be written")
    return outside_program("podman", "PODMAN", "install conda-forge's podman")


@contextlib.contextmanager
def in_network_of(pid):
    """Move this thread, and the threads and programs that it starts, to a process's network."""

    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NEW_NETWORK_NAMESPACE):
            raise OSError(ctypes.get_errno(), "setns failed")

    with (
        Path("/proc/thread-self/ns/net").open() as ours,
        Path(f"/proc/{pid}/ns/net").open() as theirs,
    ):
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)


class Host:
    def __init__(self, programs, images=None):
        """`images` is another host's `root`, whose images this one can use."""
        self._programs = programs
        self._podman = require_containers()
        self.root = programs.folder / "storage"
        self._environment = self._configure(images)
        init = outside_program("catatonit", "CATATONIT", "apt-get install catatonit")
        # While any host holds this lock, Podman's parent control groups are in use.
        self._lock = os.open(_CONTROL_GROUPS, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        unshare = ("unshare", *_NAMESPACES, "--fork", "--mount-proc", "--kill-child")
        self._holder = programs.start(
            *unshare, init, "--", "sh", "-ec", _BOOT, stdin=subprocess.PIPE
        )
        self._holder.says("up\n")
        (self.init,) = psutil.Process(self._holder.process.pid).children()
        self._enter = ["nsenter", *_NAMESPACES, "--target", str(self.init.pid)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.process.stdin.close()
        self._holder.process.wait(PATIENCE)
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_empty_control_groups()
        os.close(self._lock)

    def run(self, *command, env=None, check=True):
        """Return the finished command."""
        done = subprocess.run(
            [*self._enter, *map(str, command)],
            env=self._programs.environment | self._environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def start(self, *command, env=None, kind=Running):
        env = self._environment | (env or {})
        return self._programs.start(*self._enter, *command, env=env, kind=kind)

    def podman(self, *arguments):
        return self.run(self._podman, *arguments).stdout

    def serve_api(self):
        """Return the address of Podman's Docker-compatible API, for this host's programs."""
        address = "unix:///run/podman.sock"
        service = self.start(self._podman, "--log-level=info", "system", "service", "-t0", address)
        service.says("API service listening")
        return address

    def start_journal(self):
        journald = outside_program(_JOURNALD, "JOURNALD", "apt-get install systemd")
        self.start("sh", "-ec", _START_JOURNAL, journald)
        socket = Path(f"/proc/{self.init.pid}/root/run/systemd/journal/socket")
        wait_for(socket.exists)

    def state(self, container):
        return json.loads(self.podman("inspect", "--format", "{{json .State}}", container))

    def log(self, container):
        done = self.run(self._podman, "logs", container)
        return done.stdout + done.stderr

    def processes(self, name):
        """Return the processes of this name, in any container."""
        found = []
        for process in self.init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if process.name() == name else []
        return found

    def _configure(self, images):
        folder = self._programs.folder
        # conda-forge's conmon cannot write to the journal.
        conmon = outside_program("conmon", "CONMON", "apt-get install conmon")
        (folder / "containers.conf").write_text(_CONTAINERS_CONF.format(conmon=json.dumps(conmon)))
        storage = _STORAGE_CONF.format(
            root=json.dumps(str(self.root)),
            runroot=json.dumps("/run/storage"),
            stores=json.dumps([str(images)] if images else []),
        )
        (folder / "storage.conf").write_text(storage)
        (folder / ".config/containers").mkdir(parents=True)
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        (folder / ".config/containers/policy.json").write_text(json.dumps(policy))
        return {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "HOME": str(folder),
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
            "PATH": f"{os.environ['PATH']}:{Path(self._podman).parent}",
            # Process 1 here is the host's own, so nothing outside it can be found.
            "ENGINEWATCH_DISCOVER_ROOT": "1",
        }


def _remove_empty_control_groups():
    for pattern in ("libpod_parent", "*/libpod_parent"):
        for parent in _CONTROL_GROUPS.glob(pattern):
            for group, _, _ in os.walk(parent, topdown=False):
                with contextlib.suppress(OSError):  # it has another Podman's processes
                    Path(group).rmdir()
