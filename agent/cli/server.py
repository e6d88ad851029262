"""`enginewatch server`"""

from pathlib import Path
from typing import Annotated

import typer

from agent.cli.config import Config
from agent.core.errors import UsageError


def server(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:9470.")
    ] = None,
    db: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="A SQLite file, or its sqlite:/// URL. Default: server.db in the state folder.",
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Run the control server and its dashboard.

    Tokens come from ENGINEWATCH_TOKEN (for sidecars) and ENGINEWATCH_ADMIN_TOKEN (for reading).
    One that is not set is made, kept and printed.
    """
    from agent.cli import resources
    from agent.cli.serving import serve

    name = db and db.removeprefix("sqlite:///")
    if name and "://" in name:
        raise UsageError("--db must be a SQLite file or a sqlite:/// URL.")
    database = Path(name) if name else resources.default_state_dir("") / "server.db"
    listener = resources.listen(listen, resources.SERVER_ADDRESS, or_any_port=False)
    serve(listener, database, show_join_line=True)
