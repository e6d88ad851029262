"""The real logrotate."""

import subprocess

import pytest

from tests.support.programs import outside_program
from tests.tail.watched import Watched


@pytest.mark.parametrize("is_down", [False, True], ids=["watched", "while down"])
@pytest.mark.parametrize(
    "mode",
    [
        "create",
        "create compress",
        "create compress delaycompress",
        "copytruncate",
        "copytruncate compress",
    ],
)
def test_every_line_is_read_once_and_in_order(tmp_path, mode, is_down):
    logrotate = outside_program("logrotate", "LOGROTATE", "install logrotate")
    watched, config = Watched(tmp_path), tmp_path / "rotate.conf"
    config.write_text("\n".join([f"{watched.log} {{", "rotate 9", *mode.split(), "}"]))
    config.chmod(0o644)
    watched.write(300)
    watched.read()
    if is_down:
        watched.restart()
    for _ in range(4):
        watched.write(300)
        subprocess.run([logrotate, "--force", "--state", tmp_path / "status", config], check=True)
        watched.write(300)
        if not is_down:
            watched.read()
    assert watched.read() == watched.written
    if "copytruncate" in mode:
        assert watched.gaps >= 1
    elif not (is_down and "compress" in mode):  # where a reused inode looks like a copy
        assert watched.gaps == 0
