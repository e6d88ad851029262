"""What every handler needs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from agent.control.auth import Tokens
from agent.control.store import Store

_Result = TypeVar("_Result")


class Context:
    def __init__(self, store: Store, tokens: Tokens) -> None:
        self.tokens = tokens
        self._store = store
        # One thread, so that transactions never compete for SQLite's one write lock.
        self._thread = ThreadPoolExecutor(1)

    async def ask(self, question: Callable[[Store], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, question, self._store)

    def close(self) -> None:
        self._thread.shutdown()
        self._store.close()


CONTEXT = web.AppKey("context", Context)
