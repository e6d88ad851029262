"""The route that sidecars post to. Reports that arrive together share a commit."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from aiohttp import web
from sqlalchemy.exc import DataError, OperationalError

from agent.control import limits
from agent.control.api.operations import CALLER, Operations, decoded, read_body
from agent.control.auth import AUTH_STATE, Caller, refusal, too_often, unknown_token
from agent.control.context import CONTEXT, Context
from agent.control.fleet.survey import Survey
from agent.control.ingest.decoding import LazyReport, statuses_in
from agent.control.storage import ingest
from agent.control.storage.ingest import Batch
from agent.schema.report import REPORT_VERSION, Command, Receipt, Rejection, Report

operations = Operations()
# A commit costs as much as ten reports, so a busy server lets them gather while they keep coming.
_LINGER = 0.01
_MAX_LINGERS = 8
_Answer = Receipt | None


class Reports(msgspec.Struct):
    reports: list[Report]
    # When the post was sent, by the worker's clock. The default is the time of its newest report.
    time: float | None = None


class _RawReports(msgspec.Struct):
    reports: list[msgspec.Raw]
    time: float | None = None


class _LazyReports(msgspec.Struct):
    reports: list[LazyReport]
    time: float | None = None


_decode_all = msgspec.json.Decoder(_LazyReports).decode


class Inbox:
    def __init__(self, context: Context) -> None:
        self.posts = limits.RateLimit(context.settings.rate_limit)
        self._context = context
        self._waiting: list[tuple[Batch, asyncio.Future[_Answer]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._is_busy = False

    async def store(self, batch: Batch) -> _Answer:
        answer: asyncio.Future[_Answer] = asyncio.Future()
        self._waiting.append((batch, answer))
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit_all())
        return await asyncio.shield(answer)

    async def _commit_all(self) -> None:
        while self._waiting:
            for _ in range(_MAX_LINGERS if self._is_busy else 0):
                gathered = len(self._waiting)
                await asyncio.sleep(_LINGER)
                if len(self._waiting) == gathered:
                    break
            count = size = 0
            while count < len(self._waiting) and size < limits.MAX_REPORTS:
                count, size = count + 1, size + len(self._waiting[count][0].reports)
            group, self._waiting = self._waiting[:count], self._waiting[count:]
            await self._commit(group)
            self._is_busy = count > 1 or bool(self._waiting)

    async def _commit(self, group: list[tuple[Batch, asyncio.Future[_Answer]]]) -> None:
        try:
            batches = [batch for batch, _ in group]
            answers = await self._context.write(ingest.add, batches, time.time())
        except Exception as error:
            for each in group:
                if len(group) == 1 or isinstance(error, OperationalError):
                    each[1].set_exception(error)
                else:  # one of them is at fault, and the others must not suffer
                    await self._commit([each])
        else:
            for (_, future), answer in zip(group, answers, strict=True):
                future.set_result(answer)


INBOX = web.AppKey("inbox", Inbox)


@operations.add("POST /reports", "report", body=Reports)
async def post_reports(request: web.Request) -> Receipt:
    """Stores reports and responds after the commit. A duplicate is accepted and ignored."""
    caller, inbox = request[CALLER], request.app[INBOX]
    body = await read_body(request)
    post = _split(body)
    batch: Sequence[Report | msgspec.Raw] = post.reports
    if len(batch) > limits.MAX_REPORTS:
        raise refusal(web.HTTPBadRequest, f"Send at most {limits.MAX_REPORTS} reports per post.")
    reports, rejected = {}, []
    for index, each in enumerate(batch):
        try:
            reports[index] = _checked(each, caller)
        except (ValueError, RecursionError) as error:
            rejected.append(Rejection(index, str(error)))
    sender = caller.worker or next((each.worker for each in reports.values()), "")
    if inbox.posts.is_exceeded(sender):
        most = request.app[CONTEXT].settings.rate_limit
        raise too_often(f"A worker may post at most {most:g} times per second.")
    inbox.posts.count(sender)
    posted = post.time or max((report.time for report in reports.values()), default=0.0)
    is_single = isinstance(post, _LazyReports) and len(batch) == 1
    status_json = statuses_in(body)[0] if is_single else None
    receipt = await _store(
        inbox, reports, Batch([], posted, caller.token_hash, status_json), rejected
    )
    if receipt is None:
        request.app[AUTH_STATE].worker_tokens.pop(caller.token_hash or "", None)
        raise unknown_token("report")
    receipt.requests += _weighings(request.app[CONTEXT].surveyor.latest, reports.values())
    receipt.accepted = len(batch) - len(rejected)
    receipt.rejected = rejected
    return receipt


def _weighings(survey: Survey, reports: Iterable[Report]) -> Iterator[Command]:
    for name, report in {report.worker: report for report in reports}.items():
        share = survey.shares.get(name)
        if share is None:
            continue
        # The survey is older than this report, and must not keep a recovered worker out.
        is_outdated = survey.workers[name].digest.health.state != report.status.health.state
        if share or not is_outdated:
            yield Command("weigh", name, share=share)


def _split(body: bytes) -> _LazyReports | _RawReports:
    """In one pass if all is well. Else one by one, so that a bad report takes no other with it."""
    if len(body) <= limits.MAX_REPORT:
        with contextlib.suppress(ValueError, RecursionError):
            return _decode_all(body)
    return decoded(body, _RawReports)


def _checked(report: Report | msgspec.Raw, caller: Caller) -> Report:
    if isinstance(report, msgspec.Raw):
        if len(report) > limits.MAX_REPORT:
            raise ValueError(f"A report may have at most {limits.MAX_REPORT:,} bytes")
        report = msgspec.json.decode(report, type=LazyReport)
    if report.version != REPORT_VERSION:
        raise ValueError(
            f"Report version {report.version} is unknown. This server reads {REPORT_VERSION}"
        )
    if caller.worker not in (None, report.worker):
        raise ValueError(f"This token is for {caller.worker} only. Run with --id {caller.worker}")
    limits.check(report)
    return report


async def _store(
    inbox: Inbox, reports: dict[int, Report], post: Batch, rejected: list[Rejection]
) -> _Answer:
    """A report that cannot be stored is rejected, or its worker would send it for ever."""
    try:
        return await inbox.store(post._replace(reports=list(reports.values())))
    except (DataError, ValueError, ArithmeticError) as error:
        if len(reports) <= 1:
            reason = str(error) if isinstance(error, ValueError) else "It cannot be stored"
            rejected.extend(Rejection(index, reason) for index in reports)
            return Receipt(accepted=0)
    listed, half = list(reports.items()), len(reports) // 2
    await _store(inbox, dict(listed[:half]), post, rejected)
    return await _store(inbox, dict(listed[half:]), post, rejected)
