"""Puts a bounded load on an engine."""

import asyncio
from collections.abc import Callable

import aiohttp

from agent.calibration.plan import Plan, Sent, Succeeded
from agent.calibration.prompts import Prompts
from agent.calibration.request import Reply, send
from agent.core.calibration import Workload
from agent.engines.client import EngineError, auth_headers
from agent.engines.registry import DIALECTS

_PILOT_WORDS = (2, 12)
_PILOT_OUTPUT_TOKENS = 2
# About what the nonce and a start token take, for an engine that does not count prompts.
_ASSUMED_OVERHEAD = 10


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # The default pool would queue requests above 100 and report the wait as the engine's.
        # llama-server closes kept connections without warning, which would read as failures.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Content-Type": "application/json", **auth_headers(api_key)},
        timeout=aiohttp.ClientTimeout(total=None),  # the budget bounds everything
    )


class Load:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        plan: Plan,
        workload: Workload,
        tell: Callable[[Sent | Succeeded], None],
    ) -> None:
        self._session, self._plan, self._workload, self._tell = session, plan, workload, tell
        self._route = DIALECTS[plan.engine.backend].routes[0]
        self._prompts = Prompts(plan.options.seed)
        self._words = max(1, workload.input_tokens - _ASSUMED_OVERHEAD)
        # The most requests that we have had open at once.
        self.peak = 0

    async def warm_up(self) -> float:
        """Finds the route and the prompt's length in words. Returns one request's seconds."""
        self.peak = 1
        few, many = _PILOT_WORDS
        for route in DIALECTS[self._plan.engine.backend].routes:
            self._route = route
            short = await self._request(few, _PILOT_OUTPUT_TOKENS)
            if short.http_status not in (404, 405, 501):
                break
        self._require_success(short)
        long = self._require_success(await self._request(many, _PILOT_OUTPUT_TOKENS))
        if short.prompt_tokens and long.prompt_tokens:
            per_word = max(1.0, (long.prompt_tokens - short.prompt_tokens) / (many - few))
            missing = self._workload.input_tokens - long.prompt_tokens
            self._words = max(1, many + int(missing // per_word))
        full = self._require_success(await self._request(self._words, self._workload.output_tokens))
        return full.ended - full.sent

    async def closed_loop(self, concurrency: int, rounds: int) -> list[Reply]:
        """Keeps `concurrency` requests open, each replaced `rounds` - 1 times as it ends."""
        self.peak = max(self.peak, concurrency)
        replies: list[Reply] = []
        failed = False

        async def client() -> None:
            nonlocal failed
            for _ in range(rounds):
                if failed:
                    return  # an engine that fails requests gets no more
                reply = await self._request(self._words, self._workload.output_tokens)
                replies.append(reply)
                failed |= reply.error is not None

        await asyncio.gather(*(client() for _ in range(concurrency)))
        return replies

    async def _request(self, words: int, output_tokens: int) -> Reply:
        model = self._plan.options.model or self._plan.engine.model
        body = self._route.body(model, self._prompts.make(words), output_tokens)
        self._tell(Sent())
        reply = await send(self._session, self._plan.url, self._route, body)
        if reply.error is None:
            self._tell(Succeeded())
        return reply

    def _require_success(self, reply: Reply) -> Reply:
        where = self._plan.url + self._route.path
        if reply.http_status in (401, 403):
            raise EngineError(f"{where} refuses us; set ENGINEWATCH_ENGINE_API_KEY to its key")
        if reply.error == "invalid_request":
            raise EngineError(
                f"{where} rejects our request (HTTP {reply.http_status}); "
                "check --model, --input-tokens and --output-tokens"
            )
        if reply.error:
            raise EngineError(f"a single request to {where} failed ({reply.error}); see its log")
        if reply.output_tokens is None:
            raise EngineError(f"{where} gives no token counts, so throughput cannot be measured")
        return reply
