"""A simulated engine: it has a real engine's routes and log, known timings, and no model."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections import deque
from pathlib import Path

from aiohttp import web

from agent.demo.logs import LOGS, Profile, Served, TgiLog
from agent.demo.replies import Ask, bytes_for_token, read_ask
from agent.engines.fields import Json

_KEPT_TIMINGS = 10_000
_TGI_PATHS = ("/generate_stream", "/generate")
_OPENAI_PATHS = ("/v1/completions", "/v1/chat/completions")
# Running requests, waiting requests, and a counter that rises with each token.
_METRICS = {
    "tgi": ("tgi_batch_current_size", "tgi_queue_size", "tgi_batch_inference_success"),
    "vllm": (
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:generation_tokens_total",
    ),
    "llamacpp": (
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
        "llamacpp:n_decode_total",
    ),
}


class SimulatedEngine:
    """A word is a token. Each slot decodes at full speed, so throughput is flat beyond `slots`."""

    def __init__(self, profile: Profile, log_path: Path, port: int = 0) -> None:
        self.profile, self.log_path = profile, log_path
        self.open_requests = self.most_open = self._generated = self._running = 0
        # The true timings of the latest requests.
        self.served: deque[Served] = deque(maxlen=_KEPT_TIMINGS)
        # Bound but not listening, so it refuses connections until it serves.
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", port))
        port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = LOGS[profile.backend](profile, port)
        self._numbers = itertools.count()
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(profile.slots):
            self._free_slots.put_nowait(slot)
        # Clear it, and the engine stalls while its health route goes on answering.
        self.moving = asyncio.Event()
        self.moving.set()
        self._runner: web.AppRunner | None = None

    def begin_loading(self) -> None:
        self._write(self._log.starting())

    async def serve(self) -> None:
        self._runner = web.AppRunner(
            self._app(), access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=1024).start()
        self._write(self._log.ready())

    def run_out_of_memory(self) -> None:
        self._write(self._log.out_of_memory())

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()
        self._runner = None
        self._listener.close()

    def _write(self, lines: list[str]) -> None:
        with self.log_path.open("a") as log:
            log.writelines(f"{line}\n" for line in lines)

    def _app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/{path:.*}", self._document)
        is_tgi = self.profile.backend == "tgi"
        for path in _TGI_PATHS if is_tgi else _OPENAI_PATHS:
            app.router.add_post(path, self._generate)
        return app

    async def _document(self, request: web.Request) -> web.Response:
        model, context = self.profile.model, self.profile.context_tokens
        listed = {"id": model, "owned_by": self.profile.backend, "max_model_len": context}
        documents: dict[str, dict[str, Json]] = {
            "tgi": {
                "/info": {
                    "model_id": model,
                    "version": "simulated",
                    "max_total_tokens": context,
                    "max_concurrent_requests": TgiLog.ADMITTED,
                }
            },
            "vllm": {"/version": {"version": "simulated"}, "/v1/models": {"data": [listed]}},
            "llamacpp": {
                "/props": {
                    "total_slots": self.profile.slots,
                    "build_info": "simulated",
                    "default_generation_settings": {"n_ctx": context},
                },
                "/v1/models": {"data": [listed]},
            },
        }
        document = {"/health": {}, **documents[self.profile.backend]}.get(request.path)
        return web.json_response(document, status=404 if document is None else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        figures = (self._running, self.open_requests - self._running, self._generated)
        values = zip(_METRICS[self.profile.backend], figures, strict=True)
        return web.Response(text="".join(f"{name} {value}\n" for name, value in values))

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        arrived, ask = time.monotonic(), read_ask(request.path, await request.json())
        self.open_requests += 1
        self.most_open = max(self.most_open, self.open_requests)
        try:
            slot = await self._free_slots.get()
            self._running += 1
            try:
                return await self._answer(request, ask, slot, time.monotonic() - arrived)
            finally:
                self._running -= 1
                self._free_slots.put_nowait(slot)
        finally:
            self.open_requests -= 1

    async def _answer(
        self, request: web.Request, ask: Ask, slot: int, queue: float
    ) -> web.StreamResponse:
        profile, number = self.profile, next(self._numbers)
        kind = "text/event-stream" if ask.streams else "application/json"
        response = web.StreamResponse(headers={"Content-Type": kind})
        began = first = last = time.monotonic()
        self._write(self._log.began(number, slot))
        with contextlib.suppress(ConnectionError):  # the client has gone
            await response.prepare(request)
            for index in range(ask.output_tokens):
                # Against the start, so that a late wake-up does not add up.
                await asyncio.sleep(began + profile.ttft + index * profile.tpot - time.monotonic())
                await self.moving.wait()
                self._generated += 1
                last = time.monotonic()
                first = first if index else last
                await response.write(bytes_for_token(ask, index))
            tokens = (ask.prompt_tokens, ask.output_tokens)
            self.served.append(Served(number, slot, *tokens, queue, first - began, last - first))
            self._write(self._log.finished(self.served[-1]))
        return response
