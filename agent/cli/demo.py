"""`enginewatch demo`"""

from typing import Annotated

import typer


def demo(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For the dashboard. Default: 127.0.0.1:9470."),
    ] = None,
) -> None:
    """Run a control server and a small fleet of simulated engines, until Ctrl-C."""
    import asyncio
    import os
    import tempfile
    from pathlib import Path

    from agent.cli import own_server
    from agent.cli.output import say
    from agent.demo.fleet import run_fleet

    with tempfile.TemporaryDirectory(prefix="enginewatch-demo-") as folder:
        server = own_server.start(Path(folder, "server.db"), listen)
        say("the demo's engines are simulated; its sidecars and server are real. Ctrl-C ends it.")
        try:
            asyncio.run(run_fleet(Path(folder), server.url, server.token))
        finally:
            os.close(server.lifeline)
            server.process.wait()
