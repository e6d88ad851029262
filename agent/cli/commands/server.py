"""The `server` command."""

from pathlib import Path
from typing import Annotated

from agent.cli import resources, serving
from agent.control.alerting.receivers.catalog import RECEIVERS
from agent.control.context import ServerSettings
from agent.errors import UsageError
from agent.options import Option, file, is_http_url, positive, seconds, url

_USUAL = ServerSettings()


def _receivers(help: str) -> Option:
    def check(urls: list[str]) -> list[str]:
        if not all(map(is_http_url, urls)):  # the URL is a secret, so it is not repeated
            raise ValueError("it must be an http:// or https:// URL.")
        return urls

    return Option(help, "URL", check)


def _below_one(ratio: float) -> float:
    if not 0 < ratio < 1:
        raise ValueError("it must be above 0 and below 1, such as 0.999 for 99.9%.")
    return ratio


def server(
    listen: Annotated[
        str | None,
        Option("The address to listen on.", "HOST:PORT", default=resources.SERVER_ADDRESS),
    ] = None,
    db: Annotated[
        str | None,
        Option(
            "A SQLite file or a postgresql:// URL.",
            "PATH_OR_URL",
            default="server.db in the state folder",
        ),
    ] = None,
    tls_cert: Annotated[Path | None, file("Serve HTTPS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, file("The private key, if it is not in --tls-cert.")] = None,
    shared_token: Annotated[
        bool,
        Option("Accept ENGINEWATCH_TOKEN from any worker. Otherwise each needs its own token."),
    ] = True,
    webhook: Annotated[list[str] | None, _receivers("Post alerts to this URL as JSON.")] = None,
    slack_webhook: Annotated[list[str] | None, _receivers("Post alerts to Slack here.")] = None,
    alertmanager: Annotated[
        list[str] | None, _receivers("Send alerts to this Alertmanager.")
    ] = None,
    public_url: Annotated[
        str | None,
        url(
            "The server's address in alerts' links and the join line.",
            default="the address that it listens on",
        ),
    ] = None,
    retire_after: Annotated[
        float,
        seconds(
            "Retire a worker after this long without a report. Its next report brings it back."
        ),
    ] = _USUAL.retire_after,
    alert_wait: Annotated[
        float,
        seconds(
            "How long a problem, a change of its cause or a recovery must last before it is sent."
        ),
    ] = _USUAL.alert_wait,
    objective: Annotated[
        float, Option("The share of requests that should be good.", "RATIO", _below_one)
    ] = _USUAL.objective,
    history_days: Annotated[
        float, Option("The days for which per-minute history is kept.", "N", positive)
    ] = _USUAL.history_days,
    rate_limit: Annotated[
        float, Option("The most posts per second that one worker may send.", "N", positive)
    ] = _USUAL.rate_limit,
) -> None:
    """Tokens come from ENGINEWATCH_TOKEN (for sidecars) and ENGINEWATCH_ADMIN_TOKEN (for you).
    If one is not set, the server generates it. It shows it on a terminal, and otherwise names
    the file that holds it.

    Example: enginewatch server --listen 0.0.0.0:9470 --tls-cert chain.pem --tls-key key.pem
    """
    if tls_key and not tls_cert:
        raise UsageError("--tls-key needs --tls-cert.")
    tls = serving.tls_context(tls_cert, tls_key) if tls_cert else None
    urls = {"webhook": webhook, "slack_webhook": slack_webhook, "alertmanager": alertmanager}
    settings = ServerSettings(
        receivers=tuple(kind(url) for name, kind in RECEIVERS.items() for url in urls[name] or ()),
        alert_wait=alert_wait,
        objective=objective,
        history_days=history_days,
        rate_limit=rate_limit,
        retire_after=retire_after,
        public_url=public_url,
    )
    listener = resources.listen(listen, resources.SERVER_ADDRESS, or_any_port=False)
    database = db or str(resources.default_state_dir("") / "server.db")
    serving.serve(listener, database, settings, tls, shares_token=shared_token)
