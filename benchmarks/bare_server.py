"""The least that a control server could do: decode each post and store it in a grouped commit."""

import asyncio
import sqlite3
import sys

import orjson
import uvloop
from aiohttp import web

_LINGER = 0.01


def main(database: str, address: str) -> None:
    connection = sqlite3.connect(database)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("CREATE TABLE workers (id TEXT PRIMARY KEY, body BLOB)")
    rows: list[tuple[str, bytes]] = []
    committed = asyncio.Event()

    def commit() -> None:
        with connection:
            connection.executemany("REPLACE INTO workers VALUES (?, ?)", rows)
        rows.clear()
        committed.set()
        committed.clear()

    async def take(request: web.Request) -> web.Response:
        if body := await request.read():
            if not rows:
                asyncio.get_running_loop().call_later(_LINGER, commit)
            rows.append((orjson.loads(body)["reports"][0]["worker"], body))
            await committed.wait()
        return web.Response(text='{"accepted":1}')

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", take)
    host, port = address.split(":")
    web.run_app(
        app, host=host, port=int(port), loop=uvloop.new_event_loop(), print=None, access_log=None
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[-1])
