"""The engines that discovery has found, in the terminal."""

import shlex
from collections.abc import Sequence

from agent.engines.catalog import ENGINES
from agent.host.discovery.scan import Engine


def describe_engines(engines: Sequence[Engine]) -> str:
    return "\n\n".join(map(_describe, engines)) or "No running engine was found."


def _describe(engine: Engine) -> str:
    journal = engine.journal and f"the journal of {engine.journal}"
    lines = [
        f"{ENGINES[engine.backend].title}, process {engine.pid} ({engine.id})",
        f"  URL:    {engine.url or f'None. {engine.url_problem}'}",
        f"  Log:    {', '.join(engine.logs) or journal or f'None. {engine.log_problem}'}",
    ]
    source = [word for log in engine.logs for word in ("--log", log)]
    source += ["--journal", engine.journal] if engine.journal else []
    if source and not engine.supervised:
        # Without a URL, the port in the log could be another program's in our namespace.
        command = ["enginewatch", "run", *source, "--engine-url", engine.url or "none"]
        lines.append(f"  Watch:  {shlex.join(command)}")
    elif engine.url and not engine.supervised:
        lines.append(f"  Watch:  enginewatch run --pid {engine.pid}")
    return "\n".join(lines)
