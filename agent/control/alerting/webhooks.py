"""How the `server` command names a webhook."""

from agent.control.alerting.receivers.base import Receiver
from agent.control.alerting.receivers.catalog import RECEIVERS


def Webhook(url: str, is_slack: bool = False) -> Receiver:
    return RECEIVERS["slack_webhook" if is_slack else "webhook"](url)
