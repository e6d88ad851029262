"""The wheels with which the project can be installed without a network."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def gather_wheels(folder, *extras, also=()):
    """Download the build backend, and pack the rest again from this environment, which is quicker."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    subprocess.run([*pip, *pyproject["build-system"]["requires"]], check=True)
    project = pyproject["project"]
    wanted = [*project["dependencies"], *also]
    for extra in extras:
        wanted += project["optional-dependencies"][extra]
    for name in set(_with_dependencies(map(Requirement, wanted))):
        _pack(importlib.metadata.distribution(name), folder)


def _with_dependencies(requirements, extras=()):
    for requirement in requirements:
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement.name
            needed = map(Requirement, importlib.metadata.requires(requirement.name) or ())
            yield from _with_dependencies(needed, requirement.extras)


def _pack(package, folder):
    (record,) = (file for file in package.files if file.match("*.dist-info/RECORD"))
    name = record.parent.stem
    tag = re.search(r"Tag: (py3\S+|cp\S+|py2\.py3\S+)", package.read_text("WHEEL"))[1]
    with zipfile.ZipFile(folder / f"{name}-{tag}.whl", "w") as wheel:
        for file in package.files:
            is_installed_outside = file.parts[0] == ".."
            if not is_installed_outside and file.suffix != ".pyc":
                wheel.write(file.locate(), file)
            # A program such as py-spy. pip writes those of entry points itself.
            elif file.parent.name == "bin" and file.name not in package.entry_points.names:
                wheel.write(file.locate(), f"{name}.data/scripts/{file.name}")
