"""The routes under /api/v1."""

import time

import msgspec
from aiohttp import web

from agent.control.context import CONTEXT
from agent.control.records import Worker
from agent.core.report import REPORT_VERSION, Receipt, Rejection, Report

routes = web.RouteTableDef()
_MOST_REPORTS = 1000
_PAGE, _LARGEST_PAGE = 500, 10080
_TOKEN_NAMES = {"report": "ENGINEWATCH_TOKEN", "admin": "ENGINEWATCH_ADMIN_TOKEN"}


class _Reports(msgspec.Struct):
    # Decoded one by one, so that a bad report does not take the others with it.
    reports: list[msgspec.Raw]


def _json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


def refusal(kind: type[web.HTTPError], reason: str) -> web.HTTPError:
    body = msgspec.json.encode({"error": reason}).decode()
    return kind(text=body, content_type="application/json")


def _require(request: web.Request, wanted: str) -> None:
    role = request.app[CONTEXT].tokens.role_of(request)
    needs = f"this route needs 'Authorization: Bearer' with the server's {_TOKEN_NAMES[wanted]}"
    if role is None:
        error = refusal(web.HTTPUnauthorized, f"the token is missing or wrong; {needs}")
        error.headers["WWW-Authenticate"] = "Bearer"
        raise error
    if role != wanted:
        raise refusal(web.HTTPForbidden, needs)


def _limit(request: web.Request) -> int:
    text = request.query.get("limit", str(_PAGE))
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 0 < int(text) <= _LARGEST_PAGE):
        raise refusal(web.HTTPBadRequest, f"limit must be a number from 1 to {_LARGEST_PAGE}")
    return int(text)


async def _named_worker(request: web.Request) -> Worker:
    _require(request, "admin")
    name = request.match_info["id"]
    worker = await request.app[CONTEXT].ask(lambda store: store.worker(name, time.time()))
    if worker is None:
        raise refusal(web.HTTPNotFound, "no worker has reported under this id")
    return worker


def _read_report(raw: msgspec.Raw) -> Report:
    report = msgspec.json.decode(raw, type=Report)
    if report.version != REPORT_VERSION:
        raise ValueError(f"version {report.version} is unknown; this server reads {REPORT_VERSION}")
    return report


@routes.post("/api/v1/reports")
async def post_reports(request: web.Request) -> web.Response:
    _require(request, "report")
    try:
        batch = msgspec.json.decode(await request.read(), type=_Reports).reports
    except (ValueError, RecursionError) as error:
        raise refusal(
            web.HTTPBadRequest, f'the body is not {{"reports": [...]}}: {error}'
        ) from error
    if len(batch) > _MOST_REPORTS:
        raise refusal(web.HTTPBadRequest, f"send at most {_MOST_REPORTS} reports at a time")
    reports, rejected = [], []
    for index, raw in enumerate(batch):
        try:
            reports.append(_read_report(raw))
        except ValueError as error:
            rejected.append(Rejection(index, str(error)))
    # The answer lets the sidecar forget them, so it comes only after the commit.
    await request.app[CONTEXT].ask(lambda store: store.add(reports, time.time()))
    return _json(Receipt(len(reports), rejected))


@routes.get("/api/v1/workers")
async def get_workers(request: web.Request) -> web.Response:
    _require(request, "admin")
    after, limit = request.query.get("cursor", ""), _limit(request)
    found = await request.app[CONTEXT].ask(
        lambda store: store.workers(time.time(), after, limit + 1)
    )
    page = found[:limit]
    return _json({"workers": page, "next": page[-1].id if len(found) > limit else None})


@routes.get("/api/v1/workers/{id}")
async def get_worker(request: web.Request) -> web.Response:
    return _json(await _named_worker(request))


@routes.get("/api/v1/workers/{id}/history")
async def get_history(request: web.Request) -> web.Response:
    worker, limit = await _named_worker(request), _limit(request)
    points = await request.app[CONTEXT].ask(lambda store: store.history(worker.id, limit))
    return _json({"history": points})


@routes.get("/api/v1/workers/{id}/incidents")
async def get_incidents(request: web.Request) -> web.Response:
    worker, limit = await _named_worker(request), _limit(request)
    found = await request.app[CONTEXT].ask(lambda store: store.incidents(worker.id, limit))
    return _json({"incidents": found})
