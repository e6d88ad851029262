"""Stores the changes that the workers of a large fleet post between their whole reports.

They replace one column of the worker's row, and nothing is read or worked out for them. Readers
lay them over the stored digest and status, and the next whole report takes their place.
"""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from agent.control.storage import commands, tokens
from agent.control.storage.database import lock, storable
from agent.control.storage.schema import workers
from agent.schema.report import Command, Receipt

_MINUTE = 60
_EARLY = 10
# A statement has many rows, since its thread waits for Python's global lock after each statement.
# The number is fixed, since SQLite keeps every different statement together with its last values.
_ROWS = 64
_NO_ROW = ("", "", 0, 0, "")
# Only a worker that is reporting and has no problem is due later than now.
_STORE = """
UPDATE workers
SET sequence = posted.column4, changes = posted.column5, last_seen = {mark},
    due = due - last_seen + {mark}
FROM (VALUES {rows}) AS posted
WHERE id = posted.column1 AND epoch = posted.column2 AND base = posted.column3
    AND sequence < posted.column4 AND due + 0 > {mark} AND retired + 0 IS NULL
"""


class Posted(NamedTuple):
    worker: str
    epoch: str
    base: int
    sequence: int
    json: str
    # Of a token for one worker, which may have been revoked.
    token_hash: str | None = None


def add(connection: Connection, posts: Sequence[Posted], now: float) -> list[Receipt | None]:
    """Return a receipt for each post, or None if its worker must send the whole report."""
    revoked = tokens.use(connection, {post.token_hash for post in posts if post.token_hash}, now)
    # One statement may change a row only once.
    chosen = {post.worker: post for post in posts if post.token_hash not in revoked}
    stored = _store(connection, chosen, now) if chosen else {}
    is_paused = commands.is_calibration_paused(connection)
    return [
        Receipt(1, [], [Command("pause_calibration", post.worker)] if is_paused else [])
        if stored.get(post.worker) is post
        else None
        for post in posts
    ]


def seconds_until_whole(worker: str, interval: float, now: float) -> float:
    """Return the time until a worker's next whole report. History needs one in every minute.

    Each worker has its own second of the minute, so that the fleet's reports are spread out.
    """
    second = zlib.crc32(worker.encode()) % 1000 / 1000 * max(0.0, _MINUTE - 2 * interval)
    wait = second - now % _MINUTE
    # A report that comes a little early, after a slow receipt, stands for its minute too.
    return wait if wait > _EARLY else wait + _MINUTE


def _store(connection: Connection, posts: dict[str, Posted], now: float) -> dict[str, Posted]:
    """Return those that were stored."""
    lock(connection, "workers", posts)
    rows = [
        (post.worker, storable(post.epoch), post.base, post.sequence, post.json)
        for post in posts.values()
    ]
    statement = _statement(connection.dialect.name)
    stored = 0
    for first in range(0, len(rows), _ROWS):
        some = rows[first : first + _ROWS]
        values = itertools.chain(*some, *[_NO_ROW] * (_ROWS - len(some)))
        stored += connection.exec_driver_sql(statement, (now, now, *values, now)).rowcount
    if stored == len(posts):
        return posts
    query = select(*workers.c["id", "changes"]).where(workers.c.id.in_(posts))
    found = connection.execute(query.where(workers.c.last_seen == now))
    return {name: posts[name] for name, json in found if json == posts[name].json}


@functools.cache
def _statement(dialect: str) -> str:
    mark = "?" if dialect == "sqlite" else "%s"
    row = f"({', '.join([mark] * 5)})"
    return _STORE.format(mark=mark, rows=", ".join([row] * _ROWS))
