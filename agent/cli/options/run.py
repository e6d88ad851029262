"""The options of `run`, which `doctor` shares."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from agent.cli.options import common as options
from agent.cli.options.calibration import read_calibration
from agent.cli.options.config import Config
from agent.cli.options.groups import with_options
from agent.errors import UsageError
from agent.schema.report import MAX_LABELS, WORKER_ID

if TYPE_CHECKING:
    from agent.loadtest.calibrate.plan import Options
    from agent.sidecar.settings import Settings

_MIN_WINDOW, _MAX_WINDOW = 15, 86400
_LABEL = re.compile(r"([A-Za-z0-9._/-]{1,64})=(.{0,256})")


class Setup(NamedTuple):
    settings: "Settings"
    command: list[str]
    listen: str | None
    dashboard: bool
    probe_gpus: bool
    pid: int | None


def _window(seconds: float) -> float:
    if not _MIN_WINDOW <= seconds <= _MAX_WINDOW:
        raise typer.BadParameter(f"it must be between {_MIN_WINDOW} and {_MAX_WINDOW} seconds.")
    return seconds


def _ratio(value: float) -> float:
    if not 0 <= value <= 1:
        raise typer.BadParameter("it must be between 0 and 1, such as 0.05 for 5%.")
    return value


@with_options(read_calibration)
def read_setup(
    calibration: "Options",
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- ENGINE COMMAND", help="Start the engine and follow its output."),
    ] = None,
    log: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            readable=False,
            help="A log file or a glob to follow, or - for standard input. Repeatable.",
        ),
    ] = None,
    journal: Annotated[
        str | None,
        typer.Option(
            metavar="UNIT", help="Follow the journal of a systemd unit, or of CONTAINER_NAME=NAME."
        ),
    ] = None,
    pid: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Find the log and the address of this engine process."
        ),
    ] = None,
    all: Annotated[
        bool, typer.Option("--all", help="Watch every engine on this host, each as its own worker.")
    ] = False,
    backend: options.Backend = "auto",
    rules: options.Rules = None,
    engine_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.engine_url,
            help="The engine's address, for health probes, metrics and calibration. With no log, "
            "only this is watched. With 'none', "
            "only the log is read. Default: the port in the log.",
        ),
    ] = None,
    control_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.http_url,
            help="The control server to report to. Its token is read from ENGINEWATCH_TOKEN.",
        ),
    ] = None,
    dashboard: Annotated[
        bool,
        typer.Option(
            "--dashboard", help="Start a control server on this machine and report to it."
        ),
    ] = False,
    protocol: Annotated[
        Literal["native", "vast"],
        typer.Option(
            help="How to report. With vast, the sidecar replaces vast-pyworker's log watcher."
        ),
    ] = "native",
    perf_sanity: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --protocol vast, a JSON file of bounds for a plausible result.",
        ),
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="This worker's name in the fleet. Default: the host name and a suffix.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The address to serve /status, /metrics, /healthz and /readyz on. "
            "Default: 127.0.0.1:9477.",
        ),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", readable=False, help="The folder in which the sidecar keeps its state."
        ),
    ] = None,
    interval: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=options.positive, help="The time between reports."
        ),
    ] = 5.0,
    stall_after: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="The engine is stalled if requests wait and nothing moves for this long.",
        ),
    ] = 60.0,
    stuck_after: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="The engine is stuck if its start makes no progress for this long.",
        ),
    ] = 300.0,
    window: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=_window,
            help="The period of the recent figures. Baselines and hold times scale with it.",
        ),
    ] = 300.0,
    slo_e2e: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="The worker is degraded if the recent p95 of end-to-end time is above this.",
        ),
    ] = None,
    slo_error_ratio: Annotated[
        float,
        typer.Option(
            metavar="RATIO",
            callback=_ratio,
            help="The worker is degraded if the engine fails a larger share of recent requests. "
            "1 turns this off.",
        ),
    ] = 0.25,
    canary: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=options.not_negative,
            help="After this long without a successful request, send a one-token request to "
            "check that the engine still generates. By default one is sent only when clients "
            "wait and nothing moves. 0 sends none.",
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A label for this worker. Repeatable."),
    ] = None,
    price_per_hour: Annotated[
        float | None,
        typer.Option(
            metavar="USD",
            callback=options.not_negative,
            help="The worker's hourly price, from which the cost per token is computed.",
        ),
    ] = None,
    advertise_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.http_url,
            help="The address at which Prometheus can scrape this sidecar.",
        ),
    ] = None,
    ca_file: options.CaFile = None,
    probe_gpus: Annotated[
        bool,
        typer.Option("--probe-gpus", help="Test the GPUs with torch before starting the engine."),
    ] = False,
    config: Config = None,
    calibrate: Annotated[
        Literal["startup", "idle", "never"] | None,
        typer.Option(
            case_sensitive=False,
            rich_help_panel=options.CALIBRATION_PANEL,
            help="When to load-test the engine. startup: only before its first request. "
            "idle: also after a minute without requests. "
            "Default: startup, but never for Ollama and the web UIs.",
        ),
    ] = None,
    hold_readiness: Annotated[
        bool,
        typer.Option(
            "--hold-readiness",
            rich_help_panel=options.CALIBRATION_PANEL,
            help="Keep /readyz at 503 during the calibration at the engine's start, so that no "
            "client interrupts it.",
        ),
    ] = False,
) -> Setup:
    from agent.cli.options import vast
    from agent.rulebook import read_user_rules
    from agent.sidecar.settings import Settings

    if command and log:
        raise UsageError(
            f"Give --log or an engine command, not both ('{command[0]}' was read as a command). "
            "Repeat --log for each file, and quote a glob."
        )
    if journal and (command or log):
        raise UsageError("--journal cannot be combined with --log or an engine command.")
    if (pid or all) and (command or log or journal or protocol == "vast" or (pid and all)):
        raise UsageError(
            f"--{'all' if all else 'pid'} finds the log itself. It cannot be combined with "
            "another source, or with --protocol vast."
        )
    if all and (engine_url or advertise_url or price_per_hour or options.named_backend(backend)):
        raise UsageError(
            "--engine-url, --backend, --advertise-url and --price-per-hour describe one engine, "
            "so they cannot be combined with --all."
        )
    if probe_gpus and not command:
        raise UsageError("--probe-gpus needs -- ENGINE COMMAND: it would disturb a running engine.")
    if dashboard and control_url:
        raise UsageError("--dashboard starts a control server of its own. Leave out --control-url.")
    if id is not None and (not re.fullmatch(WORKER_ID, id) or id in (".", "..")):
        raise UsageError("--id must be 1 to 128 letters, digits, dots, dashes or underscores.")
    if canary and engine_url == "none":
        raise UsageError("--canary sends requests, so it cannot be used with --engine-url none.")
    if len(label or ()) > MAX_LABELS:
        raise UsageError(f"A control server takes at most {MAX_LABELS} labels.")
    settings = Settings(
        state_dir=str(state_dir or ""),
        logs=[str(path) for path in log or ()],
        journal=journal,
        backend=options.named_backend(backend),
        rules=read_user_rules(rules or ()),
        engine_url=engine_url,
        control_url=control_url,
        id=id,
        labels=dict(map(_label, label or ())),
        price_per_hour=price_per_hour,
        advertise_url=advertise_url,
        ca_file=ca_file,
        interval=interval,
        stall_after=stall_after,
        stuck_after=stuck_after,
        window=window,
        slo_e2e=slo_e2e,
        slo_error_ratio=slo_error_ratio,
        canary=canary,
        holds_readiness=hold_readiness,
        # The operator of a whole host has not chosen each of its engines for a load test.
        calibrate=calibrate or ("never" if all else None),
        watches_all=all,
        calibration=calibration,
    )
    if protocol == "vast":
        vast.configure(settings, perf_sanity)
    elif perf_sanity:
        raise UsageError("--perf-sanity needs --protocol vast.")
    return Setup(settings, command or [], listen, dashboard, probe_gpus, pid)


def _label(text: str) -> tuple[str, str]:
    found = _LABEL.fullmatch(text)
    if found is None or not text.isprintable():
        raise UsageError(f"--label {text!r} is not KEY=VALUE. Write it as region=eu-west.")
    return found[1], found[2]
