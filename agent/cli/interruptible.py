"""Runs a load test so that a stop signal cancels it, and it can still give its result."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import TypeVar

_Result = TypeVar("_Result")


def run_interruptibly(test: Coroutine[None, None, _Result]) -> _Result:
    async def main() -> _Result:
        task = asyncio.ensure_future(test)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    return asyncio.run(main())
