"""`enginewatch server`"""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from agent.cli.options import common as options
from agent.cli.options.config import Config
from agent.errors import UsageError


def _webhooks(urls: list[str] | None) -> list[str] | None:
    for url in urls or ():
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:  # the value is not repeated: it is a secret
            raise typer.BadParameter("it must be an http:// or https:// URL.")
    return urls


def server(
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="The address to listen on. Default: 127.0.0.1:9470."
        ),
    ] = None,
    db: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="A SQLite file or a postgresql:// URL. Default: server.db in the state folder.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Serve HTTPS with this PEM certificate chain."),
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The private key, if it is not in the --tls-cert file."),
    ] = None,
    shared_token: Annotated[
        bool,
        typer.Option(
            "--shared-token/--no-shared-token",
            help="Accept ENGINEWATCH_TOKEN from any worker. If this is off, each worker "
            "needs a token of its own.",
        ),
    ] = True,
    webhook: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", callback=_webhooks, help="Post alerts to this URL as JSON. Repeatable."
        ),
    ] = None,
    slack_webhook: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", callback=_webhooks, help="Post alerts to this Slack webhook. Repeatable."
        ),
    ] = None,
    alertmanager: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", callback=_webhooks, help="Send alerts to this Alertmanager. Repeatable."
        ),
    ] = None,
    public_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.http_url,
            help="The server's address as people and workers reach it, for links in alerts and "
            "for the join line. Default: the address that it listens on.",
        ),
    ] = None,
    retire_after: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="Retire a worker that has not reported for this long. Its next report brings "
            "it back.",
        ),
    ] = 86400.0,
    alert_wait: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="How long a problem must last before its alert is sent, and a recovery "
            "before the alert is resolved.",
        ),
    ] = 5.0,
    history_days: Annotated[
        float,
        typer.Option(
            metavar="N", callback=options.positive, help="Retention of per-minute history, in days."
        ),
    ] = 7.0,
    rate_limit: Annotated[
        float,
        typer.Option(
            metavar="N",
            callback=options.positive,
            help="The most posts per second that one worker may send.",
        ),
    ] = 50.0,
    config: Config = None,
) -> None:
    """Run the control server and its dashboard.

    Tokens come from ENGINEWATCH_TOKEN (for sidecars) and ENGINEWATCH_ADMIN_TOKEN (for you).
    If one is not set, the server generates it. It shows it on a terminal, and otherwise names
    the file that holds it.

    Example: enginewatch server --listen 0.0.0.0:9470 --tls-cert chain.pem --tls-key key.pem
    """
    from agent.cli.actions import resources, serving
    from agent.control.alerting.webhooks import Webhook
    from agent.control.context import ServerSettings

    if tls_key and not tls_cert:
        raise UsageError("--tls-key needs --tls-cert.")
    tls = serving.tls_context(tls_cert, tls_key) if tls_cert else None
    settings = ServerSettings(
        webhooks=(
            *(Webhook(url) for url in webhook or ()),
            *(Webhook(url, is_slack=True) for url in slack_webhook or ()),
        ),
        alert_wait=alert_wait,
        history_days=history_days,
        rate_limit=rate_limit,
        alertmanagers=tuple(alertmanager or ()),
        retire_after=retire_after,
        public_url=public_url,
    )
    listener = resources.listen(listen, resources.SERVER_ADDRESS, or_any_port=False)
    database = db or str(resources.default_state_dir("") / "server.db")
    serving.serve(listener, database, settings, tls, shares_token=shared_token)
