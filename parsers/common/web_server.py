"""The lines of the web server in front of an engine that logs no requests of its own."""

from parsers.events import Described, Rejected, Stage
from parsers.formats.access import Access
from parsers.lifecycle.effects import Level
from parsers.lifecycle.machine import Lifecycle
from parsers.patterns import regex

COUNTS = ("finished", "embeddings")
# INFO:     Waiting for application startup.
UVICORN = regex(r"(INFO|WARNING|ERROR): +")
# Uvicorn running on http://0.0.0.0:8000 (Press CTRL+C to quit)
_LISTENING = regex(r"Uvicorn running on \S{0,300}:(\d{1,5})")


def count_request(access: Access, lifecycle: Lifecycle) -> None:
    """Take an access line, which also shows that the server is up."""
    lifecycle.answered()
    outcome = access.outcome(serving=lifecycle.phase != "stopping")
    if outcome is None:
        return
    if isinstance(outcome, Rejected):
        lifecycle.survived()
    else:
        lifecycle.served()
    lifecycle.emit(outcome)


def read_uvicorn(message: str, level: str, lifecycle: Lifecycle, time: float | None) -> None:
    """Take one of uvicorn's own messages, which come after the engine has loaded."""
    if message.startswith("Started server process"):
        if lifecycle.phase != "loading" or lifecycle.has_certainly_failed:
            lifecycle.start(None)
        lifecycle.stage(Stage("serve", time))
    elif listening := _LISTENING.match(message):
        lifecycle.emit(Described(port=int(listening[1]), counts=COUNTS))
        lifecycle.ready(time)
    elif message.startswith("Shutting down"):
        lifecycle.stop()
    else:
        read_logged(message, "ERROR" if level == "ERROR" else "INFO", lifecycle, None)


def read_logged(message: str, level: Level, lifecycle: Lifecycle, time: float | None) -> None:
    """Pass a logger's message to the crash reader. A traceback that was logged was also caught."""
    if message.startswith("Traceback"):
        lifecycle.read(message, time)
        lifecycle.state.crashes.mark_handled()
    else:
        lifecycle.read(message, time, level)
