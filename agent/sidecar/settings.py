"""What a sidecar is told to do."""

from typing import Literal, NamedTuple

import msgspec

from agent.calibration.plan import Options

CalibrateWhen = Literal["startup", "idle", "never"]


class Settings(msgspec.Struct, kw_only=True):
    state_dir: str
    # Absolute names and globs, unless a stream (- or a named pipe) is read.
    logs: list[str] = []
    stream: str | None = None
    # The logs are those that the parent of `run -- COMMAND` writes.
    supervised: bool = False
    backend: str | None = None
    # "none" reads logs only; None takes the port in the log.
    engine_url: str | None = None
    control_url: str | None = None
    id: str | None = None
    labels: dict[str, str] = {}
    interval: float = 5.0
    stuck_after: float = 300.0
    calibrate: CalibrateWhen = "startup"
    calibration: Options = msgspec.field(default_factory=Options)


class Secrets(NamedTuple):
    token: str | None = None
    engine_api_key: str | None = None
