"""`enginewatch status`"""

from typing import Annotated

import typer

from agent.cli.options import common as options


def status(
    agent_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.http_url,
            help="The sidecar's address. Default: each of yours on this machine.",
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep the status up to date until Ctrl-C.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show the status of a running sidecar and its engine.

    Example: enginewatch status --json
    """
    from agent.cli.actions.status import fetch_all, local_urls, watch_status
    from agent.cli.views import output
    from agent.cli.views.status import render_workers
    from agent.cli.views.terminal import console

    urls = [agent_url] if agent_url else local_urls()
    if watch:
        watch_status(urls, as_json=json)
        return
    statuses, document = fetch_all(urls)
    if json:
        output.print_json(document)
    else:
        console().print(render_workers(statuses))
