"""The options of `run` and `doctor` that the sidecar does not need, and the checks between all."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from agent.cli.options import vast
from agent.cli.resources import SIDECAR_ADDRESS
from agent.engines.catalog import detect_command
from agent.errors import UsageError
from agent.options import Argument, Group, Option, file
from agent.sidecar.settings import Settings

_SOURCES = "--log PATH, --journal UNIT, --engine-url URL, --pid N, --all or -- ENGINE COMMAND"


class Setup(msgspec.Struct):
    settings: Annotated[Settings, Group()]
    command: Annotated[
        list[str],
        Argument(
            "Start the engine and follow its output.", "-- ENGINE COMMAND", given_as=list[str]
        ),
    ] = []
    pid: Annotated[
        int | None, Option("Find the log and the address of this engine process.", "N", min=1)
    ] = None
    listen: Annotated[
        str | None,
        Option(
            "The address of /status, /metrics, /healthz and /readyz.",
            "HOST:PORT",
            default=SIDECAR_ADDRESS,
        ),
    ] = None
    agent_check: Annotated[
        str | None,
        Option("Answer HAProxy's agent-check here, with the state and the weight.", "HOST:PORT"),
    ] = None
    dashboard: Annotated[
        bool, Option("Start a control server on loopback, report to it, and print its link.")
    ] = False
    probe_gpus: Annotated[bool, Option("Test the GPUs with torch before starting the engine.")] = (
        False
    )
    protocol: Annotated[
        Literal["native", "vast"],
        Option("How to report: native, or vast to replace vast-pyworker's log watcher.", "NAME"),
    ] = "native"
    perf_sanity: Annotated[
        Path | None, file("With vast, a JSON file of bounds for a plausible result.")
    ] = None


def complete(setup: Setup) -> None:
    """Check the options against each other, and fill in the settings that follow from them."""
    _check(setup)
    settings = setup.settings
    if setup.protocol == "vast":
        vast.configure(settings, setup.perf_sanity)
    if settings.watches_all:
        # The operator of a whole host has not chosen each of its engines for a load test.
        settings.calibrate = settings.calibrate or "never"
    has_source = setup.command or settings.has_log or settings.engine_url not in (None, "none")
    if setup.pid or not has_source:
        _discover(setup)
    elif settings.own_engines and settings.backend is None:
        settings.backend = _own_backend(setup)


def _own_backend(setup: Setup) -> str:
    """Return the engine that is meant, since no line of a log can name one of the user's own."""
    if setup.command and (started := detect_command(setup.command)):
        return started
    names = [spec.name for spec in setup.settings.own_engines]
    if len(names) > 1:
        raise UsageError(f"Choose one of the engines with --backend: {', '.join(names)}.")
    return names[0]


def _check(setup: Setup) -> None:
    settings, command = setup.settings, setup.command
    if command and settings.logs:
        raise UsageError(
            f"Give --log or an engine command, not both ('{command[0]}' was read as a command). "
            "Repeat --log for each file, and quote a glob."
        )
    if settings.journal and (command or settings.logs):
        raise UsageError("--journal cannot be combined with --log or an engine command.")
    has_source = command or settings.has_log or setup.protocol == "vast"
    finder = "--all" if settings.watches_all else "--pid"
    if (setup.pid and has_source) or (settings.watches_all and (has_source or setup.pid)):
        raise UsageError(
            f"{finder} finds the log itself. It cannot be combined with another source, or with "
            "--protocol vast."
        )
    of_one = (
        settings.engine_url,
        settings.backend,
        settings.advertise_url,
        settings.advertise_engine_url,
        settings.price_per_hour,
    )
    if settings.watches_all and any(of_one):
        raise UsageError(
            "--engine-url, --backend, --advertise-url, --advertise-engine-url and --price-per-hour "
            "describe one engine, so they cannot be combined with --all."
        )
    if setup.probe_gpus and not command:
        raise UsageError("--probe-gpus needs -- ENGINE COMMAND: it would disturb a running engine.")
    if setup.dashboard and settings.control_url:
        raise UsageError("--dashboard starts a control server of its own. Leave out --control-url.")
    if settings.canary and settings.engine_url == "none":
        raise UsageError("--canary sends requests, so it cannot be used with --engine-url none.")
    if setup.perf_sanity and setup.protocol != "vast":
        raise UsageError("--perf-sanity needs --protocol vast.")


def _discover(setup: Setup) -> None:
    """Find the engine that --pid names. If nothing names one, the error lists those that run."""
    from agent.cli.views.engines import describe_engines
    from agent.host.discovery.scan import Discovery
    from agent.sidecar.all_engines import settings_for

    discovery = Discovery()  # which checks its own setting, also for --all
    if setup.settings.watches_all:
        return
    if setup.pid is None:
        problem = f"There is nothing to follow. Give {_SOURCES}."
        if engines := [engine for engine in discovery.scan() if not engine.supervised]:
            advice = "Watch one with its command, or all of them with 'enginewatch run --all'."
            problem += f"\n\nThese engines are running. {advice}\n\n{describe_engines(engines)}"
        raise UsageError(problem)
    engine = discovery.engine_of(setup.pid)
    setup.settings = settings_for(engine, setup.settings)
    setup.settings.process = (engine.pid, engine.started_at)
    if not setup.settings.has_log and setup.settings.engine_url == "none":
        why = " ".join(filter(None, (engine.log_problem, engine.url_problem)))
        raise UsageError(f"Process {setup.pid} has neither a log nor an address to watch. {why}")
