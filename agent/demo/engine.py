"""A simulated engine: it has a real engine's routes and log, known timings, and no model."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable
from pathlib import Path

import orjson
from aiohttp import web

from agent.demo.logs import LOGS, Profile, Served, TgiLog
from agent.engines.dialect import Json

# From the token's index, the number of tokens and the prompt's length.
_Event = Callable[[int, int, int], Json]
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

    def __init__(self, profile: Profile, log_path: Path) -> None:
        self.profile, self.log_path = profile, log_path
        self.open_requests = self.most_open = self._generated = 0
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = LOGS[profile.backend](profile, port)
        self._numbers = itertools.count()
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(profile.slots):
            self._free_slots.put_nowait(slot)
        self._runner = web.AppRunner(self._app(), access_log=None, shutdown_timeout=0.1)

    def begin_loading(self) -> None:
        self._write(self._log.starting())

    async def serve(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()
        self._write(self._log.ready())

    async def run_out_of_memory(self) -> None:
        self._write(self._log.out_of_memory())
        await self.close()

    async def close(self) -> None:
        if self._runner.server is not None:
            await self._runner.cleanup()
        self._listener.close()

    def _write(self, lines: list[str]) -> None:
        with self.log_path.open("a") as log:
            log.writelines(f"{line}\n" for line in lines)

    def _app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/{path:.*}", self._document)
        if self.profile.backend == "tgi":
            app.router.add_post("/generate_stream", self._generate_stream)
        else:
            app.router.add_post("/v1/completions", self._completions)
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
        running = min(self.open_requests, self.profile.slots)
        figures = (running, self.open_requests - running, self._generated)
        values = zip(_METRICS[self.profile.backend], figures, strict=True)
        return web.Response(text="".join(f"{name} {value}\n" for name, value in values))

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        return await self._stream(request, body["prompt"], body["max_tokens"], _openai_event)

    async def _generate_stream(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        tokens = body["parameters"]["max_new_tokens"]
        return await self._stream(request, body["inputs"], tokens, _tgi_event)

    async def _stream(
        self, request: web.Request, prompt: str, tokens: int, event: _Event
    ) -> web.StreamResponse:
        arrived, number, prompt_tokens = time.monotonic(), next(self._numbers), len(prompt.split())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.open_requests += 1
        self.most_open = max(self.most_open, self.open_requests)
        slot = await self._free_slots.get()
        try:
            began, prefill = time.monotonic(), self.profile.ttft
            self._write(self._log.began(number, slot))
            await response.prepare(request)
            for index in range(tokens):
                # Against the start, so that a late wake-up does not add up.
                await asyncio.sleep(began + prefill + index * self.profile.tpot - time.monotonic())
                data = orjson.dumps(event(index, tokens, prompt_tokens))
                self._generated += 1
                await response.write(b"data: %s\n\n" % data)
            queue, decode = began - arrived, time.monotonic() - began - prefill
            served = Served(number, slot, prompt_tokens, tokens, queue, prefill, max(0.0, decode))
            self._write(self._log.finished(served))
        except ConnectionError:
            pass  # the client has gone
        finally:
            self._free_slots.put_nowait(slot)
            self.open_requests -= 1
        return response


def _openai_event(index: int, tokens: int, prompt_tokens: int) -> Json:
    if index < tokens - 1:
        return {"choices": [{"text": " word"}]}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return {"choices": [{"text": " word", "finish_reason": "length"}], "usage": usage}


def _tgi_event(index: int, tokens: int, prompt_tokens: int) -> Json:
    if index < tokens - 1:
        return {"token": {"text": " word"}}
    details = {"generated_tokens": tokens, "input_length": prompt_tokens}
    return {"token": {"text": " word"}, "generated_text": " word" * tokens, "details": details}
