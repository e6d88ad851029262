"""The kinds of receiver, each under the name of the server's option that takes its URLs."""

from agent.control.alerting.receivers.alertmanager import Alertmanager
from agent.control.alerting.receivers.base import Receiver
from agent.control.alerting.receivers.slack import Slack
from agent.control.alerting.receivers.webhook import Webhook

RECEIVERS: dict[str, type[Receiver]] = {
    "webhook": Webhook,
    "slack_webhook": Slack,
    "alertmanager": Alertmanager,
}
