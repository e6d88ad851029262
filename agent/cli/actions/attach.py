"""Finds the log and the address of an engine that is named by its process, or not at all."""

from agent.cli.views.engines import describe_engines
from agent.errors import UsageError
from agent.host.discovery.scan import Discovery
from agent.sidecar.all_engines import settings_for
from agent.sidecar.settings import Settings

_SOURCES = "--log PATH, --journal UNIT, --engine-url URL, --pid N, --all or -- ENGINE COMMAND"


def attach(settings: Settings, command: list[str], pid: int | None) -> Settings:
    if settings.watches_all:
        Discovery()  # which checks its own setting
        return settings
    if pid is not None:
        engine = Discovery().engine_of(pid)
        settings = settings_for(engine, settings)
        settings.process = (engine.pid, engine.started_at)
        if not settings.has_log and settings.engine_url == "none":
            why = " ".join(filter(None, (engine.log_problem, engine.url_problem)))
            raise UsageError(f"Process {pid} has neither a log nor an address to watch. {why}")
    elif not (command or settings.has_log or settings.engine_url not in (None, "none")):
        raise UsageError(f"There is nothing to follow. Give {_SOURCES}.{_found()}")
    return settings


def _found() -> str:
    engines = [each for each in Discovery().scan() if not each.supervised]
    if not engines:
        return ""
    advice = "Watch one with its command, or all of them with 'enginewatch run --all'."
    return f"\n\nThese engines are running. {advice}\n\n{describe_engines(engines)}"
