"""What a sidecar is told to do. The fields with an `Option` are the options of `run`."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from agent.engines.catalog import ENGINES
from agent.errors import UsageError
from agent.loadtest.calibrate.plan import Options
from agent.options import (
    RULES_HELP,
    Backend,
    CaFile,
    Group,
    Option,
    engine_api,
    not_negative,
    seconds,
    url,
)
from agent.own_engines import OwnEngines
from agent.rulebook import read_user_rules
from agent.schema.capacity import Slo
from agent.schema.hardware import Gpu, Probe
from agent.schema.report import MAX_LABELS, WORKER_ID
from agent.sidecar.sinks.vast.settings import VastSettings
from parsers.rules import RuleFile

CalibrateWhen = Literal["startup", "idle", "never"]

_MIN_WINDOW = 15
_MAX_WINDOW = 86400
_LABEL = re.compile(r"([A-Za-z0-9._/-]{1,64})=(.{0,256})")
_ID_RULE = "1 to 128 letters, digits, dots, dashes or underscores"


def _texts(paths: list[Path]) -> list[str]:
    return [str(path) for path in paths]


def _engine_url(text: str) -> str:
    return text if text == "none" else engine_api(text)


def _worker_id(text: str) -> str:
    if not re.fullmatch(WORKER_ID, text) or text in (".", ".."):
        raise UsageError(f"--id must be {_ID_RULE}.")
    return text


def _labels(texts: list[str]) -> dict[str, str]:
    if len(texts) > MAX_LABELS:
        raise UsageError(f"A control server takes at most {MAX_LABELS} labels.")
    labels = {}
    for text in texts:
        found = _LABEL.fullmatch(text)
        if found is None or not text.isprintable():
            raise UsageError(f"--label {text!r} is not KEY=VALUE. Write it as region=eu-west.")
        labels[found[1]] = found[2]
    return labels


def _window(length: float) -> float:
    if not _MIN_WINDOW <= length <= _MAX_WINDOW:
        raise ValueError(f"it must be between {_MIN_WINDOW} and {_MAX_WINDOW} seconds.")
    return length


def _ratio(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("it must be between 0 and 1, such as 0.05 for 5%.")
    return value


class Settings(msgspec.Struct, kw_only=True):
    # At the launch they become absolute, and a stream (- or a named pipe) moves to `stream`.
    logs: Annotated[
        list[str],
        Option(
            "A log file or a glob to follow, or - for standard input.",
            "PATH",
            _texts,
            name="log",
            given_as=list[Path],
        ),
    ] = []
    journal: Annotated[
        str | None,
        Option("Follow the journal of a systemd unit, or of CONTAINER_NAME=NAME.", "UNIT"),
    ] = None
    # `id` is then the prefix of the workers' ids.
    watches_all: Annotated[
        bool, Option("Watch every engine on this host, each as its own worker.", name="all")
    ] = False
    # These come first, since --backend may name one of them.
    own_engines: OwnEngines = ()
    backend: Backend = None
    # The files' contents, as they were when they were checked.
    rules: Annotated[
        list[RuleFile], Option(RULES_HELP, "FILE", read_user_rules, given_as=list[Path])
    ] = []
    engine_url: Annotated[
        str | None,
        Option(
            "The engine's address, for health probes, metrics and calibration. With no log, only "
            "this is watched. With 'none', only the log is read, which suits a replayed log.",
            "URL",
            _engine_url,
            default="the port in the log",
        ),
    ] = None
    control_url: Annotated[
        str | None, url("The control server to report to. ENGINEWATCH_TOKEN has its token.")
    ] = None
    ca_file: CaFile = None
    id: Annotated[
        str | None,
        Option(
            f"The worker's name: {_ID_RULE}.",
            "NAME",
            _worker_id,
            default="the host name and a random suffix",
        ),
    ] = None
    labels: Annotated[
        dict[str, str],
        Option("A label for this worker.", "KEY=VALUE", _labels, name="label", given_as=list[str]),
    ] = {}
    price_per_hour: Annotated[
        float | None,
        Option("The worker's hourly price, for the cost per token.", "USD", not_negative),
    ] = None
    advertise_url: Annotated[
        str | None, url("The address at which Prometheus can scrape this sidecar.")
    ] = None
    advertise_engine_url: Annotated[
        str | None,
        url(
            "The address at which a load balancer can reach the engine.",
            default="the engine's port on this machine's address",
        ),
    ] = None
    state_dir: Annotated[
        str,
        Option("The folder for the sidecar's state.", "DIR", str, "one of its own", given_as=Path),
    ] = ""
    interval: Annotated[float, seconds("The time between reports.")] = 5.0
    stall_after: Annotated[
        float, seconds("The engine is stalled if requests wait and nothing moves for this long.")
    ] = 60.0
    stuck_after: Annotated[
        float, seconds("The engine is stuck if its start makes no progress for this long.")
    ] = 300.0
    window: Annotated[
        float,
        seconds(
            "The period of the recent figures. Baselines and hold times scale with it.", _window
        ),
    ] = 300.0
    slo_e2e: Annotated[
        float | None,
        seconds("The worker is degraded if the recent p95 of end-to-end time is above this."),
    ] = None
    slo_error_ratio: Annotated[
        float,
        Option(
            "The worker is degraded if a larger share of recent requests fails. 1 turns this off.",
            "RATIO",
            _ratio,
        ),
    ] = 0.25
    canary: Annotated[
        float | None,
        Option(
            "After this long without a success, send a one-token request. 0 sends none.",
            "SECONDS",
            not_negative,
            default="only when clients wait and nothing moves",
        ),
    ] = None
    calibrate: Annotated[
        CalibrateWhen | None,
        Option(
            "When to load-test the engine: startup (only before its first request), idle (also "
            "after a minute without requests) or never.",
            "WHEN",
            default="startup, but never for some engines and with --all",
            any_case=True,
        ),
    ] = None
    holds_readiness: Annotated[
        bool,
        Option(
            "Keep /readyz at 503 during the calibration at the engine's start, for at most "
            "--budget, so that no client interrupts it.",
            name="hold_readiness",
        ),
    ] = False
    calibration: Annotated[Options, Group("Load test")] = msgspec.field(default_factory=Options)

    stream: str | None = None
    # The logs are those that the parent of `run -- COMMAND` writes.
    supervised: bool = False
    # For a log that names no port.
    usual_port: int | None = None
    # The URL is that of a process on this machine, which we found ourselves.
    is_discovered: bool = False
    # The id and the start time of the engine's process, if the user has named it.
    process: tuple[int, float] | None = None
    why_no_log: str | None = None
    vast: VastSettings | None = None
    gpu_probes: list[Probe] = []
    # The demo's, in place of the machine's.
    simulated_gpus: list[Gpu] | None = None

    def __post_init__(self) -> None:
        # The sidecar's process decodes its settings, and has not read the user's files.
        ENGINES.add_own(self.own_engines)

    @property
    def has_log(self) -> bool:
        return bool(self.logs or self.stream or self.journal)

    @property
    def has_parent(self) -> bool:
        """Whether our parent process or systemd logs the engine's exit with its status."""
        from agent.tail.journal import is_container  # the command line does without the readers

        return self.supervised or bool(self.journal and not is_container(self.journal))

    @property
    def scrape_interval(self) -> float:
        return min(4.0, self.interval, self.stall_after / 4, self.window / 30)

    @property
    def limits(self) -> Slo:
        return Slo(self.calibration.slo_ttft, self.calibration.slo_tpot, self.slo_e2e)

    def when_to_calibrate(self, backend: str | None) -> CalibrateWhen:
        spec = ENGINES.get(backend or "")
        by_default = spec is None or spec.calibrates_by_default
        return self.calibrate or ("startup" if by_default else "never")


class Secrets(NamedTuple):
    token: str | None = None
    engine_api_key: str | None = None
    master_token: str | None = None
