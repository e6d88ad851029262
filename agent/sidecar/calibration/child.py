"""The process that runs one calibration."""

import os
import subprocess
import sys

import msgspec

from agent.loadtest.calibrate.plan import Done, Plan, Progress, Sent
from agent.schema.calibration import Calibration

_decode = msgspec.json.Decoder(Progress).decode


class CalibrationChild:
    def __init__(self, plan: Plan) -> None:
        self.sent = self.succeeded = 0
        self.result: Calibration | None = None
        self._unfinished = b""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "agent.sidecar.calibration.main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the sidecar, which then ends the child
        )
        assert self._process.stdin and self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        # Through the pipe, since the plan holds the engine's key.
        self._process.stdin.write(msgspec.json.encode(plan) + b"\n")

    def read(self) -> None:
        """Takes in all that the child has written so far."""
        while data := self._output.read(65536):
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for progress in map(_decode, lines):
                if isinstance(progress, Done):
                    self.result = progress.result
                elif isinstance(progress, Sent):
                    self.sent += 1
                else:
                    self.succeeded += 1
        if data is not None and self.result is None:
            self.result = Calibration(error="The load generator ended without a result.")

    def end(self) -> None:
        """Its connections close with it, which makes the engine drop its requests."""
        with self._process:
            self._process.kill()
            self._process.wait()
            self.read()
