"""Builds deploy/Containerfile without a registry.

The base image holds this machine's Python, bash and coreutils, and the libraries that they load.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.deploy.wheels import ROOT, gather_wheels

BASE = "base"
IMAGE = "enginewatch"

_TOOLS = ("sh", "bash", "cat", "install", "mv", "sleep", "split", "tail", "tee", "timeout", "uname")
# Python's wheels and the engines expect these of any Linux system.
_USUAL_LIBRARIES = (
    *("libdl.so.2", "libm.so.6", "libpthread.so.0", "libresolv.so.2", "librt.so.1"),
    *("libutil.so.1", "libgcc_s.so.1", "libstdc++.so.6"),
)
_NOT_STANDARD_LIBRARY = re.compile(r"/(site-packages|test|idlelib|config-[^/]*)$|\.opt-\d\.pyc$")
_BASE_ENVIRONMENT = (
    "PATH=/usr/local/bin:/bin",
    # The build has no network, and gets its packages from a volume.
    "PIP_NO_INDEX=1",
    "PIP_FIND_LINKS=/wheels",
)


def build_images(host, folder):
    archive = folder / "base.tar"
    _write_base(archive)
    changes = (f"--change=ENV={variable}" for variable in _BASE_ENVIRONMENT)
    host.podman("import", *changes, archive, BASE)
    archive.unlink()
    gather_wheels(folder / "wheels", "postgres")
    host.podman(
        "build",
        f"--file={ROOT}/deploy/Containerfile",
        f"--build-arg=BASE={BASE}",
        f"--volume={folder}/wheels:/wheels:ro",
        f"--tag={IMAGE}",
        "--network=none",
        "--pull=never",
        "--layers=false",
        ROOT,
    )


def _write_base(archive):
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    tools = {f"bin/{name}": shutil.which(name) for name in _TOOLS}
    # Debian's Python keeps the wheel of pip outside its library.
    pip_wheels = sysconfig.get_config_var("WHEEL_PKG_DIR")
    libraries = _libraries_of([python, *tools.values(), *library.glob("lib-dynload/*.so")])
    (libc,) = (path for path in libraries if path.name == "libc.so.6")
    usual = (libc.with_name(name) for name in _USUAL_LIBRARIES)
    with tarfile.open(archive, "w", dereference=True) as tar:
        tar.add(
            library, filter=lambda each: None if _NOT_STANDARD_LIBRARY.search(each.name) else each
        )
        for path in filter(None, {python, pip_wheels, *libraries, *usual}):
            tar.add(path)
        for name, path in tools.items():
            tar.add(path, name)
        tar.addfile(_entry("usr/local/bin/python3", tarfile.SYMTYPE, link=python))
        tar.addfile(_entry("tmp", tarfile.DIRTYPE))


def _entry(name, kind, link=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.linkname = kind, 0o1777, str(link)
    return entry


def _libraries_of(programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    # libc.so.6 => /lib/x86_64-linux-gnu/libc.so.6 (0x00007fada70db000)
    return set(map(Path, re.findall(r"(/\S+) \(0x", listing)))
