"""The GPU that the steps run on, as `nvidia-smi` describes it."""

import json
import shutil
import subprocess

import pytest

from tests.gpu.simulated_driver import UUIDS, SimulatedDriver
from tests.support.programs import ENGINEWATCH, PATIENCE

SIMULATED = "simulated"
# The probe wants 3 GiB, and the server takes about 2.
_NEEDED_MIB = 5 * 1024


class Machine:
    def __init__(self, programs, choice):
        """`choice` is the start of a GPU's UUID, or SIMULATED for the CPU and a simulated driver."""
        self.programs = programs
        self.simulation = None
        self._nvidia_smi = [shutil.which("nvidia-smi")]
        if choice == SIMULATED:
            self.simulation = SimulatedDriver(programs.folder / "driver")
            programs.environment |= self.simulation.environment
            self._nvidia_smi = self.simulation.nvidia_smi
            choice = UUIDS[1]
        elif self._nvidia_smi == [None]:
            pytest.exit("nvidia-smi is not on PATH. To run the steps on a CPU, add GPU=simulated.")
        gpus = self.gpus("uuid", "mig.mode.current", "memory.free")
        # Those that MIG has not split.
        self.whole = [gpu["uuid"] for gpu in gpus if gpu["mig.mode.current"] != "Enabled"]
        # Where memory is unified, nvidia-smi gives no figure.
        free = {gpu["uuid"]: float(gpu["memory.free"] or "inf") for gpu in gpus}
        fitting = [
            uuid for uuid in self.whole if uuid.startswith(choice) and free[uuid] >= _NEEDED_MIB
        ]
        if not fitting:
            pytest.exit(f"No GPU '{choice}...' is without MIG and has 5 GiB free: {gpus}")
        self.uuid = max(fitting, key=free.get)

    def gpus(self, *fields):
        return self._query("--query-gpu", fields)

    def pids_on_the_gpu(self):
        """They are numbered as on the host, so a container's own may be missing."""
        rows = self._query("--query-compute-apps", ("gpu_uuid", "pid"))
        return {int(row["pid"]) for row in rows if row["gpu_uuid"] == self.uuid and row["pid"]}

    def gpu_command(self, *options, env=None):
        """Return what `enginewatch gpu` prints."""
        command = self.programs.start(ENGINEWATCH, "gpu", "--json", *options, env=env)
        assert command.process.wait() == 0, command.stderr
        return json.loads(command.stdout)

    def _query(self, subject, fields):
        done = subprocess.run(
            [*self._nvidia_smi, f"{subject}={','.join(fields)}", "--format=csv,noheader,nounits"],
            env=self.programs.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        # Where there is no row, some versions print a sentence.
        rows = (map(_known, line.split(", ")) for line in done.stdout.splitlines() if ", " in line)
        return [dict(zip(fields, row, strict=True)) for row in rows]


def _known(text):
    # [N/A]   [Not Supported]   [Insufficient Permissions]
    return None if text.startswith("[") or text == "N/A" else text
