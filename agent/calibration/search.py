"""Climbs from one request at a time, doubling, to the highest load that the engine holds."""

import asyncio
import math
import time
from collections.abc import Callable

from agent.calibration.load import Load, open_session
from agent.calibration.plan import Plan, Sent, Succeeded, size_workload
from agent.calibration.statistics import missed_limit, summarise
from agent.core.calibration import Calibration, Run, Sustained, Workload
from agent.engines.client import EngineClient, EngineError
from parsers.redact import redact

_MAX_CONCURRENCY = 256
# A doubling that adds less than this only lengthens the queue.
_WORTHWHILE_GAIN = 0.10
_LEVEL_SECONDS = 4.0
_LEVELS_IN_BUDGET = 12
_MOST_ROUNDS = 16
_GUARD_INTERVAL = 0.5


class _OtherTrafficError(EngineError):
    def __init__(self) -> None:
        super().__init__("the engine has other requests; calibrate it when it is idle")


async def calibrate(
    plan: Plan,
    tell: Callable[[Sent | Succeeded], None] = lambda _: None,
    measured: Callable[[Run], None] = lambda _: None,
) -> Calibration:
    workload = size_workload(plan.engine, plan.options)
    model = plan.options.model or plan.engine.model
    result = Calibration(model=model and redact(model), workload=workload)
    async with open_session(plan.api_key) as session:
        load = Load(session, plan, workload, tell)
        try:
            async with asyncio.timeout(plan.options.budget):
                await _Search(plan, workload, load, result, measured).run_guarded()
        except TimeoutError:
            _stop(result, "budget")
        except EngineError as error:
            result.sustained, result.error = None, str(error)
    result.time = time.time()
    return result


def _stop(result: Calibration, limit: str) -> None:
    if result.sustained is not None:
        result.sustained.limited_by = limit
    elif limit == "budget":
        result.error = "no level of load ended in time; raise --budget or lower --output-tokens"
    elif limit == "errors":
        result.error = "requests failed even one at a time; see the engine's log"
    else:
        result.error = f"the engine misses --slo-{limit} even with one request at a time"


class _Search:
    def __init__(
        self,
        plan: Plan,
        workload: Workload,
        load: Load,
        result: Calibration,
        measured: Callable[[Run], None],
    ) -> None:
        self._options, self._load, self._result = plan.options, load, result
        self._measured = measured
        self._deadline = time.monotonic() + plan.options.budget
        self._client = EngineClient(plan.url, plan.api_key, timeout=1.0)
        self._backend = plan.engine.backend
        kv_tokens = plan.engine.kv_tokens
        request_tokens = workload.input_tokens + workload.output_tokens
        caps = {
            "engine_concurrency": plan.engine.concurrency,
            "kv_tokens": kv_tokens and max(1, kv_tokens // request_tokens),
            "max_concurrency": plan.options.max_concurrency or _MAX_CONCURRENCY,
        }
        self._cap, self._cap_name = min((cap, name) for name, cap in caps.items() if cap)

    async def run_guarded(self) -> None:
        if await self._open_requests():
            raise _OtherTrafficError
        tasks = asyncio.create_task(self._climb()), asyncio.create_task(self._guard())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _climb(self) -> None:
        result = self._result
        seconds = await self._load.warm_up()
        concurrency = 1
        # A level that the budget would cut off is not begun: its requests would end as errors.
        while rounds := self._rounds(seconds):
            cpu = time.process_time()
            replies = await self._load.closed_loop(concurrency, rounds)
            run = summarise(replies, concurrency, time.process_time() - cpu, self._options)
            result.runs.append(run)
            self._measured(run)
            limit = missed_limit(replies, self._options) or self._flattened(run)
            if limit or run.output_tokens_per_second is None or run.e2e is None:
                return _stop(result, limit or "errors")
            result.sustained = Sustained(concurrency, run.output_tokens_per_second, self._cap_name)
            if concurrency == self._cap:
                return None
            higher = min(2 * concurrency, self._cap)
            # At worst the engine is full already, and each request waits in proportion.
            seconds, concurrency = run.e2e.mean * higher / concurrency, higher
        return _stop(result, "budget")

    def _rounds(self, seconds_each: float) -> int:
        wanted = min(_LEVEL_SECONDS, self._options.budget / _LEVELS_IN_BUDGET) / seconds_each
        affordable = (self._deadline - time.monotonic()) // seconds_each
        return int(max(0, min(max(2, math.ceil(wanted)), _MOST_ROUNDS, affordable)))

    def _flattened(self, run: Run) -> str | None:
        best = self._result.sustained
        if best is None or run.output_tokens_per_second is None or run.concurrency is None:
            return None
        needed = 1 + _WORTHWHILE_GAIN * math.log2(run.concurrency / best.concurrency)
        gained = run.output_tokens_per_second >= needed * best.output_tokens_per_second
        return None if gained else "throughput"

    async def _guard(self) -> None:
        # Gauges lag, so one reading over is not proof.
        over = 0
        while over < 2:
            await asyncio.sleep(_GUARD_INTERVAL)
            open_requests = await self._open_requests()
            over = over + 1 if open_requests and open_requests > self._load.peak else 0
        raise _OtherTrafficError

    async def _open_requests(self) -> int | None:
        try:
            scrape = await asyncio.to_thread(self._client.scrape, self._backend)
        except EngineError:
            return None  # a busy engine answers late; a dead one fails our requests
        return (scrape.load.running or 0) + (scrape.load.waiting or 0) if scrape else None
