"""What a sidecar is told to do."""

from typing import Literal, NamedTuple

import msgspec

from agent.engines.catalog import ENGINES
from agent.loadtest.calibrate.plan import Options
from agent.schema.capacity import Slo
from agent.schema.hardware import Gpu, Probe
from agent.sidecar.sinks.vast.settings import VastSettings
from agent.tail.journal import is_container
from parsers.rules import RuleFile

CalibrateWhen = Literal["startup", "idle", "never"]


class Settings(msgspec.Struct, kw_only=True):
    state_dir: str
    # Absolute names and globs, unless a stream (- or a named pipe) is read.
    logs: list[str] = []
    stream: str | None = None
    journal: str | None = None
    # The logs are those that the parent of `run -- COMMAND` writes.
    supervised: bool = False
    backend: str | None = None
    # The user's, as they were when they were checked.
    rules: list[RuleFile] = []
    # "none" reads logs only; None takes the port in the log.
    engine_url: str | None = None
    # For a log that names none.
    usual_port: int | None = None
    # The URL is that of a process on this machine, which we found ourselves.
    is_discovered: bool = False
    # The id and the start time of the engine's process, if the user has named it.
    process: tuple[int, float] | None = None
    why_no_log: str | None = None
    # `run --all`, whose `id` is the prefix of its workers' ids.
    watches_all: bool = False
    control_url: str | None = None
    vast: VastSettings | None = None
    id: str | None = None
    labels: dict[str, str] = {}
    price_per_hour: float | None = None
    advertise_url: str | None = None
    # The only certificates to trust for the control server.
    ca_file: str | None = None
    gpu_probes: list[Probe] = []
    # The demo's, in place of the machine's.
    simulated_gpus: list[Gpu] | None = None
    interval: float = 5.0
    stuck_after: float = 300.0
    stall_after: float = 60.0
    # The length of "recent".
    window: float = 300.0
    slo_e2e: float | None = None
    slo_error_ratio: float = 0.25
    # None sends one only to settle a doubt, and 0 sends none.
    canary: float | None = None
    holds_readiness: bool = False
    # None leaves it to the backend.
    calibrate: CalibrateWhen | None = None
    calibration: Options = msgspec.field(default_factory=Options)

    @property
    def has_log(self) -> bool:
        return bool(self.logs or self.stream or self.journal)

    @property
    def has_parent(self) -> bool:
        """Ours or systemd, which logs the engine's exit with its status."""
        return self.supervised or bool(self.journal and not is_container(self.journal))

    @property
    def scrape_interval(self) -> float:
        return min(4.0, self.interval, self.stall_after / 4, self.window / 30)

    @property
    def limits(self) -> Slo:
        return Slo(self.calibration.slo_ttft, self.calibration.slo_tpot, self.slo_e2e)

    def when_to_calibrate(self, backend: str | None) -> CalibrateWhen:
        by_default = backend not in ENGINES or ENGINES[backend].calibrates_by_default
        return self.calibrate or ("startup" if by_default else "never")


class Secrets(NamedTuple):
    token: str | None = None
    engine_api_key: str | None = None
    master_token: str | None = None
