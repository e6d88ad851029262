"""What each replica does in the background: alerts, their delivery, roll-ups and retention."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from agent.control.alerting import alerts, outbox
from agent.control.alerting.alertmanager import Alertmanager
from agent.control.alerting.webhooks import Webhook, host_of
from agent.control.context import CONTEXT, Context
from agent.control.storage import outages, rollups
from agent.control.storage.retention import prune

logger = logging.getLogger(__name__)
_INTERVAL, _ROLLUP_INTERVAL, _PRUNE_INTERVAL = 1.0, 5.0, 60.0
# A review takes at most one part in so many of the time, however large the fleet.
_PAUSE_PER_WORK = 40
# A pause that overruns by this means that the process was frozen.
_FROZEN = 3.0
_REFRESH_WAITS, _MIN_REFRESH, _MAX_REFRESH = 12, 2.0, 60.0


async def run_background_tasks(app: web.Application) -> AsyncIterator[None]:
    context = app[CONTEXT]
    settings = context.settings

    async def drop_old() -> None:
        await context.write(prune, time.time(), settings.history_days)
        await context.write(outbox.drop_abandoned, time.time())

    async def roll_up() -> None:
        began = time.monotonic()
        while await context.write(rollups.advance, time.time()):
            # A backlog takes at most half of the writer's time from reports.
            await asyncio.sleep(time.monotonic() - began)
            began = time.monotonic()

    # This comes before the first request, or a page could call every worker silent.
    await _succeeds(lambda: context.write(outages.record_start, time.time()))
    senders = [WebhookSender(context, each).deliver for each in settings.webhooks]
    senders += [AlertmanagerSender(context, url).deliver for url in settings.alertmanagers]
    jobs = (
        _review_alerts(context),
        _repeat(drop_old, _PRUNE_INTERVAL),
        _repeat(roll_up, _ROLLUP_INTERVAL),
        *(_repeat(deliver, _INTERVAL) for deliver in senders),
    )
    tasks = [asyncio.create_task(job) for job in jobs]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    context.close()


async def _succeeds(job: Callable[[], Awaitable[None]]) -> bool:
    try:
        await job()
    except DBAPIError:
        return False  # the request handlers log database errors
    except Exception:
        logger.exception("A background task failed because of a bug in enginewatch.")
        return False
    return True


async def _repeat(job: Callable[[], Awaitable[None]], interval: float) -> None:
    while True:
        await _succeeds(job)
        await asyncio.sleep(interval)


async def _review_alerts(context: Context) -> None:
    settings = context.settings
    webhooks = {each.key for each in settings.webhooks}
    rules = alerts.Rules(settings.alert_wait, webhooks, settings.retire_after, settings.base_url)
    last_review, had_outage, cost = time.time(), False, 0.0

    def review(connection: Connection) -> None:
        nonlocal cost
        began = time.thread_time()
        if had_outage:
            outages.record(connection, last_review, time.time())
        alerts.review(connection, rules, time.time())
        # It grows in steps, so that one review that retires thousands delays no later alert.
        spent = time.thread_time() - began
        cost = min(spent, 2 * cost + _INTERVAL / _PAUSE_PER_WORK)

    while True:
        had_outage = not await _succeeds(lambda: context.write(review))
        if not had_outage:
            last_review = time.time()
        pause = max(min(_INTERVAL, settings.alert_wait), _PAUSE_PER_WORK * cost)
        due = time.time() + pause
        await asyncio.sleep(pause)
        had_outage |= time.time() - due > _FROZEN


class WebhookSender:
    def __init__(self, context: Context, webhook: Webhook) -> None:
        self._context, self._webhook = context, webhook

    async def deliver(self) -> None:
        context, webhook, host = self._context, self._webhook, host_of(self._webhook.url)
        while delivery := await context.write(outbox.claim, webhook.key, time.time()):
            if delivery.is_expired:
                await context.write(self._drop, delivery, is_rejected=False)
                continue
            failure = await webhook.post(delivery.notice)
            if failure and not webhook.should_give_up(failure, delivery.attempts):
                if delivery.attempts == 1:
                    logger.warning("The webhook at %s failed (%s). Retrying.", host, failure.reason)
                await context.write(outbox.retry_later, delivery, time.time(), failure.retry_after)
                return
            if failure:
                logger.error(
                    "The webhook at %s rejected a notice (%s). The notice is dropped.",
                    host,
                    failure.reason,
                )
                await context.write(self._drop, delivery, is_rejected=True)
                continue
            # Also in a shutdown, or the notice would be sent again.
            await asyncio.shield(context.write(outbox.finish, delivery))

    def _drop(
        self, connection: Connection, delivery: outbox.Delivery, *, is_rejected: bool
    ) -> None:
        alerts.record_loss(connection, self._webhook.key, delivery.notice, is_rejected=is_rejected)
        outbox.finish(connection, delivery)


class AlertmanagerSender:
    def __init__(self, context: Context, url: str) -> None:
        settings = context.settings
        refresh = min(max(_MIN_REFRESH, _REFRESH_WAITS * settings.alert_wait), _MAX_REFRESH)
        self._context, self._target = context, Alertmanager(url, settings.base_url, refresh)
        self._failures = 0

    async def deliver(self) -> None:
        failure = await self._target.send(await self._context.read(alerts.listed), time.time())
        self._failures = self._failures + 1 if failure else 0
        if failure:
            if self._failures == 1:
                host = host_of(self._target.url)
                logger.warning("Alertmanager at %s failed (%s). Retrying.", host, failure.reason)
            await asyncio.sleep(max(failure.retry_after, min(self._failures, _MAX_REFRESH / 4)))
