"""The container or systemd unit that a process belongs to, and a container's files."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from agent.host import outputs
from agent.host.discovery import processes

# /docker/ID   /system.slice/docker-ID.scope   /kubepods/pod1/cri-containerd-ID.scope
# /system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:ID
_CONTAINER_ID = re.compile(r"(?<!conmon)[/:-]([0-9a-f]{64})(?:\.scope)?(?=/|$)")
_UNIT = re.compile(r"(?:/\.\.|/[^/]+\.slice)*/([^/]+\.service)(?:/|$)")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,250}")
_OCTAL = re.compile(r"\\([0-7]{3})")


class Container(NamedTuple):
    # It stays the same when the container restarts.
    name: str
    log: Path | None = None
    # What to follow, so that the logs of later restarts are read too.
    pattern: str | None = None
    # The value for --journal, if its output goes there.
    journal: str | None = None
    is_in_kubernetes: bool = False


class _DockerSettings(msgspec.Struct):
    data_root: str = msgspec.field(name="data-root", default="/var/lib/docker")
    name: str = msgspec.field(name="Name", default="")


def container_id(groups: Sequence[str]) -> str | None:
    return next((found[-1] for group in groups if (found := _CONTAINER_ID.findall(group))), None)


def system_unit(groups: Sequence[str]) -> str | None:
    """None for a user's own services, whose journal `--journal` cannot select."""
    unit = next((found[1] for group in groups if (found := _UNIT.match(group))), None)
    return None if unit is None or unit.startswith("user@") else unit


def describe_container(identifier: str, root: Path) -> Container:
    """`root` is the folder that holds the runtimes' files, normally /."""
    with contextlib.suppress(OSError):
        for link in (root / "var/log/containers").glob(f"*-{identifier}.log"):
            # /var/log/pods/NAMESPACE_POD_UID/CONTAINER/RESTARTS.log
            log = link.parent / link.readlink()
            name = f"{log.parent.parent.name.rpartition('_')[0]}_{log.parent.name}"
            pattern = f"{glob.escape(str(log.parent))}/*.log"
            return Container(name, log, pattern, is_in_kubernetes=True)
    data_root = _docker_settings(root / "etc/docker/daemon.json").data_root
    docker = root / data_root.lstrip("/") / "containers" / identifier
    podman = root / "var/lib/containers/storage/overlay-containers" / identifier
    name = _docker_settings(docker / "config.v2.json").name.lstrip("/") or identifier[:12]
    for log in (docker / f"{identifier}-json.log", podman / "userdata/ctr.log"):
        if is_readable(log):
            return Container(name, log, str(log))
    return Container(name)


def as_monitored(container: Container, monitor: int) -> Container:
    """Add the name and the log that the command line of Podman's monitor, conmon, gives."""
    options = dict(itertools.pairwise(processes.command_line(monitor)))
    name = options.get("-n") or options.get("--name") or ""
    # CRI-O uses conmon too, but only Kubernetes' own name and pattern outlast a restart.
    if container.is_in_kubernetes or not _NAME.fullmatch(name):
        return container
    # journald   or   k8s-file:/var/lib/containers/storage/overlay-containers/ID/userdata/ctr.log
    driver, _, path = (options.get("-l") or options.get("--log-path") or "").partition(":")
    if driver == "journald":
        return Container(name, journal=f"CONTAINER_NAME={name}")
    # Any process can call itself conmon, so it may name only a file that it writes.
    if path.isprintable() and _writes(monitor, Path(path)):
        return Container(name, Path(path), glob.escape(path))
    return container._replace(name=name)


def _writes(pid: int, path: Path) -> bool:
    with contextlib.suppress(OSError):
        written = (file for file in outputs.written_files(pid) if file.is_regular)
        return any(os.path.samestat(file.stat, path.stat()) for file in written)
    return False


def is_readable(path: Path) -> bool:
    """By opening it, since os.access ignores the capabilities of a user other than root."""
    try:
        path.open("rb").close()
    except OSError:
        return False
    return True


def paths_here(pid: int, path: str) -> Iterator[Path]:
    """The names that a file of another mount namespace may have in ours, as in a volume."""
    theirs = [mount for mount in _mounts(pid) if Path(path).is_relative_to(mount.point)]
    if not theirs:
        return
    # Of two mounts on one point, the later one covers the earlier.
    inner = max(reversed(theirs), key=lambda mount: len(mount.point.parts))
    on_device = inner.root / Path(path).relative_to(inner.point)
    for mount in _mounts("self"):
        if mount.device == inner.device and on_device.is_relative_to(mount.root):
            yield mount.point / on_device.relative_to(mount.root)


class _Mount(NamedTuple):
    device: str
    root: Path
    point: Path


def _mounts(pid: int | str) -> list[_Mount]:
    def path(text: str) -> Path:
        return Path(_OCTAL.sub(lambda code: chr(int(code[1], 8)), text))

    text = os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes())
    rows = (line.split(" ") for line in text.split("\n") if line)
    return [_Mount(row[2], path(row[3]), path(row[4])) for row in rows]


def _docker_settings(path: Path) -> _DockerSettings:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_DockerSettings)
    except (OSError, msgspec.DecodeError):
        return _DockerSettings()
