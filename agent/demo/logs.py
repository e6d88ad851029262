"""What each simulated engine prints: the few lines of the real format that carry facts."""

from datetime import UTC, datetime

import orjson

from agent.demo.profile import Profile
from agent.demo.scheduling import Request, Scheduler

_CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 412.00 MiB."


class Log:
    def __init__(self, profile: Profile, port: int) -> None:
        self.profile = profile
        self.port = port

    def starting(self) -> list[str]:
        raise NotImplementedError

    def ready(self) -> list[str]:
        raise NotImplementedError

    def began(self, number: int, slot: int) -> list[str]:
        return []

    def finished(self, served: Request) -> list[str]:
        return []

    def statistics(self, scheduler: Scheduler, seconds: float) -> list[str]:
        """What it prints every `seconds` while it has work."""
        return []

    def out_of_memory(self) -> list[str]:
        raise NotImplementedError


class TgiLog(Log):
    """--json-output, with two shards."""

    ADMITTED = 128

    def starting(self) -> list[str]:
        profile = self.profile
        args = (
            f'Args {{ model_id: "{profile.model}", num_shard: Some(2), '
            f"max_concurrent_requests: {self.ADMITTED}, "
            f"max_total_tokens: Some({profile.context_tokens}), port: {self.port} }}"
        )
        return [
            self._record(args),
            self._record("Starting shard", span={"rank": 0}),
            self._record("Starting shard", span={"rank": 1}),
            self._record("Shard ready in 0.1s", span={"rank": 0}),
        ]

    def ready(self) -> list[str]:
        kv_tokens = self.profile.kv_tokens
        return [
            self._record("Shard ready in 1.0s", span={"rank": 1}),
            self._record("Warming up model"),
            self._record(f"Setting max batch total tokens to {kv_tokens}"),
            self._record("Connected"),
        ]

    def finished(self, served: Request) -> list[str]:
        inference = served.prefill + served.decode
        seconds = {
            "total_time": served.queue + inference,
            "queue_time": served.queue,
            "inference_time": inference,
            "time_per_token": inference / served.output_tokens,
        }
        span = {name: f"{value * 1000:.6f}ms" for name, value in seconds.items()}
        return [self._record("Success", span=span)]

    def out_of_memory(self) -> list[str]:
        return [
            self._record(f"Method Decode encountered an error.\n{_CUDA_OOM}", level="ERROR"),
            self._record("Shard 0 crashed", level="ERROR"),
        ]

    def _record(self, message: str, level: str = "INFO", span: object = None) -> str:
        record = {
            "timestamp": datetime.now(UTC),
            "level": level,
            "message": message,
            "target": "text_generation_router",
            "span": span,
        }
        return orjson.dumps(record, option=orjson.OPT_UTC_Z).decode()


class VllmLog(Log):
    # The prompt and output tokens at the last line of statistics.
    _logged_tokens = (0, 0)

    def starting(self) -> list[str]:
        profile = self.profile
        args = {"model": profile.model, "port": self.port, "max_model_len": profile.context_tokens}
        if profile.costs:
            args |= {"max_num_seqs": profile.slots, "max_num_batched_tokens": profile.batch_tokens}
        return [
            self._record(f"non-default args: {args}"),
            self._record(f"Starting to load model {profile.model}..."),
        ]

    def ready(self) -> list[str]:
        kv_tokens = self.profile.kv_tokens
        return [
            self._record(f"GPU KV cache size: {kv_tokens:,} tokens"),
            "INFO:     Application startup complete.",
        ]

    def began(self, number: int, slot: int) -> list[str]:
        return ['INFO:     127.0.0.1:50000 - "POST /v1/completions HTTP/1.1" 200 OK']

    def statistics(self, scheduler: Scheduler, seconds: float) -> list[str]:
        before, now = self._logged_tokens, (scheduler.prompt_tokens, scheduler.generated)
        self._logged_tokens = now
        message = (
            f"Engine 000: Avg prompt throughput: {(now[0] - before[0]) / seconds:.1f} tokens/s, "
            f"Avg generation throughput: {(now[1] - before[1]) / seconds:.1f} tokens/s, "
            f"Running: {len(scheduler.running)} reqs, Waiting: {len(scheduler.waiting)} reqs, "
            f"GPU KV cache usage: {scheduler.kv_used / self.profile.kv_tokens:.1%}, "
            "Prefix cache hit rate: 0.0%"
        )
        return [self._record(message)] if now != before else []

    def out_of_memory(self) -> list[str]:
        messages = ("EngineCore encountered a fatal error.", _CUDA_OOM)
        return [self._record(message, "ERROR") for message in messages]

    def _record(self, message: str, level: str = "INFO") -> str:
        return (
            f"(APIServer pid=1) {level} {datetime.now():%m-%d %H:%M:%S} [simulated.py:1] {message}"
        )


class LlamaCppLog(Log):
    def __init__(self, profile: Profile, port: int) -> None:
        super().__init__(profile, port)
        self._began = datetime.now(UTC)

    def starting(self) -> list[str]:
        return [self._record(f"srv    load_model: loading model '{self.profile.model}'")]

    def ready(self) -> list[str]:
        slots, context = self.profile.slots, self.profile.context_tokens
        messages = (
            f"llama_context: n_ctx         = {self.profile.kv_tokens}",
            f"llama_context: n_batch       = {self.profile.batch_tokens}",
            f"srv    load_model: initializing slots, n_slots = {slots}",
            f"slot   load_model: id  0 | task -1 | new slot, n_ctx = {context}",
            f"srv          main: server is listening on http://127.0.0.1:{self.port}",
        )
        return [self._record(message) for message in messages]

    def began(self, number: int, slot: int) -> list[str]:
        return [self._record(f"slot launch_slot_: id {slot:2} | task {number} | processing task")]

    def finished(self, served: Request) -> list[str]:
        task = f"id {served.slot:2} | task {served.number} | "
        tokens = served.prompt_tokens + served.output_tokens
        timings = (
            ("prompt eval", served.prefill, served.prompt_tokens),
            ("eval", served.decode, served.output_tokens),
            ("total", served.prefill + served.decode, tokens),
        )
        return [
            self._record(f"slot print_timing: {task}"),
            *(f"{name:>11} time = {t * 1000:10.2f} ms / {n:5} tokens" for name, t, n in timings),
            self._record(f"slot      release: {task}stop processing: n_tokens = {tokens - 1}"),
        ]

    def out_of_memory(self) -> list[str]:
        return ["CUDA error: out of memory"]

    def _record(self, message: str) -> str:
        elapsed = datetime.now(UTC) - self._began
        minutes, seconds = divmod(int(elapsed.total_seconds()), 60)
        milli, micro = divmod(elapsed.microseconds, 1000)
        return f"{minutes}.{seconds:02}.{milli:03}.{micro:03} I {message}"


LOGS: dict[str, type[Log]] = {"tgi": TgiLog, "vllm": VllmLog, "llamacpp": LlamaCppLog}
