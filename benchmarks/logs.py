"""Large synthetic logs with known totals. The same seed gives the same bytes."""

import json
import random
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

_FIRST_STAMP = datetime(2026, 1, 1)
_TGI_ERRORS = (
    "no permits available",
    "`inputs` tokens + `max_new_tokens` must be <= 4096. "
    "Given: 4000 `inputs` tokens and 512 `max_new_tokens`",
    "Request failed during generation: Server error: CUDA out of memory.",
)
_SHARD_ERROR = (
    "Method Prefill encountered an error.\n"
    "Traceback (most recent call last):\nRuntimeError: CUDA out of memory"
)
# Yields each line, and whether it is a finished request.
Lines = Callable[[int, random.Random], Iterator[tuple[str, bool]]]


def write_log(path: Path, lines: Lines, count: int) -> int:
    """Returns how many requests finished in it."""
    finished = 0
    with path.open("w", encoding="utf-8") as log:
        for line, is_finished in lines(count, random.Random(1)):
            log.write(f"{line}\n")
            finished += is_finished
    return finished


def _rust_duration(nanoseconds: int) -> str:
    for unit, digits in (("s", 9), ("ms", 6), ("µs", 3)):
        if nanoseconds >= 10**digits:
            whole, fraction = divmod(nanoseconds, 10**digits)
            return f"{whole}.{fraction:0{digits}d}".rstrip("0").rstrip(".") + unit
    return f"{nanoseconds}ns"


def _tgi_record(number: int, level: str, **rest: object) -> str:
    stamp = _FIRST_STAMP + timedelta(microseconds=number * 10_007)
    record = {"timestamp": f"{stamp:%Y-%m-%dT%H:%M:%S.%f}Z", "level": level, **rest}
    return json.dumps(record, ensure_ascii=False, separators=(",", ":"))


def _parameters(max_new_tokens: int) -> str:
    return (
        "GenerateParameters { best_of: None, temperature: Some(0.7), repetition_penalty: None, "
        "frequency_penalty: None, top_k: None, top_p: Some(0.95), typical_p: None, "
        f"do_sample: true, max_new_tokens: Some({max_new_tokens}), return_full_text: None, "
        "stop: [], truncate: None, watermark: false, details: false, "
        "decoder_input_details: false, seed: None, top_n_tokens: None, grammar: None, "
        "adapter_id: None }"
    )


def _tgi_success(number: int, chance: random.Random) -> str:
    most_tokens = chance.choice((16, 64, 100, 256, 512, 1024))
    validation = int(chance.lognormvariate(12.6, 0.7))
    queue = int(chance.lognormvariate(13.5, 2.4))
    per_token = int(chance.lognormvariate(17.0, 0.4))
    inference = per_token * chance.randint(1, most_tokens)
    total = validation + queue + inference + chance.randint(5_000, 90_000)
    span = {
        "inference_time": _rust_duration(inference),
        "parameters": _parameters(most_tokens),
        "queue_time": _rust_duration(queue),
        "seed": f"Some({chance.getrandbits(64)})",
        "time_per_token": _rust_duration(per_token),
        "total_time": _rust_duration(total),
        "validation_time": _rust_duration(validation),
        "name": "generate",
    }
    return _tgi_record(
        number,
        "INFO",
        message="Success",
        target="text_generation_router::server",
        filename="router/src/server.rs",
        line_number=432,
        span=span,
        spans=[span],
    )


def _tgi_router_error(number: int, chance: random.Random) -> str:
    return _tgi_record(
        number,
        "ERROR",
        message=chance.choice(_TGI_ERRORS),
        target="text_generation_router::infer",
        filename="router/src/infer/mod.rs",
        line_number=126,
        span={"name": "generate_stream"},
        spans=[{"parameters": _parameters(512), "name": "generate"}, {"name": "generate_stream"}],
    )


def tgi_lines(count: int, chance: random.Random) -> Iterator[tuple[str, bool]]:
    """TGI 3.3's JSON, with no start: of each 100 lines, 90 are successes and 5 errors."""
    kinds: list[str] = []
    for number in range(count):
        if not kinds:
            kinds = ["success"] * 90 + ["router"] * 4 + ["shard"] + ["other"] * 5
            chance.shuffle(kinds)
        kind = kinds.pop()
        if kind == "success":
            yield _tgi_success(number, chance), True
        elif kind == "router":
            yield _tgi_router_error(number, chance), False
        else:
            text = _SHARD_ERROR if kind == "shard" else "Waiting for shard to be ready..."
            level = "ERROR" if kind == "shard" else "INFO"
            launcher = {"fields": {"message": text}, "target": "text_generation_launcher"}
            yield _tgi_record(number, level, **launcher), False


def vllm_lines(count: int, chance: random.Random) -> Iterator[tuple[str, bool]]:
    """vLLM's text with --enable-log-requests: three lines a request, and a few stats lines."""
    for number in range(count):
        tag = "(APIServer pid=7)"
        head = f"{tag} INFO {_FIRST_STAMP + timedelta(seconds=number / 100):%m-%d %H:%M:%S}"
        request = f"chatcmpl-{chance.getrandbits(64):016x}"
        if number % 100 == 0:
            text = (
                f"{head} [loggers.py:236] Engine 000: Avg prompt throughput: 803.6 tokens/s, "
                f"Avg generation throughput: 44.1 tokens/s, Running: {chance.randint(1, 64)} reqs, "
                "Waiting: 0 reqs, GPU KV cache usage: 1.9%, Prefix cache hit rate: 0.0%"
            )
        elif number % 3 == 0:
            text = (
                f"{head} [logger.py:49] Received request {request}: params: SamplingParams(n=1, "
                "presence_penalty=0.0, frequency_penalty=0.0, temperature=0.7, top_p=1.0, "
                "stop=[], ignore_eos=False, max_tokens=256), lora_request: None."
            )
        elif number % 3 == 1:
            text = f"{head} [async_llm.py:413] Added request {request}."
        else:
            text = f"{tag} INFO:     {_access(chance)}"
        yield text, text.endswith("OK")


def sglang_lines(count: int, chance: random.Random) -> Iterator[tuple[str, bool]]:
    """SGLang's default text: a prefill line, a decode line and an access line in turn."""
    for number in range(count):
        stamp = f"{_FIRST_STAMP + timedelta(seconds=number / 100):%Y-%m-%d %H:%M:%S}"
        running, usage = chance.randint(1, 64), f"token usage: {chance.random():.2f}"
        yield (
            (
                f"[{stamp} TP0] Prefill batch, #new-seq: 1, #new-token: 412, #cached-token: 0, "
                f"{usage}, #running-req: {running}, #queue-req: 0",
                f"[{stamp} TP0] Decode batch, #running-req: {running}, #token: 30110, {usage}, "
                "cuda graph: True, gen throughput (token/s): 610.50, #queue-req: 0",
                f"[{stamp}] INFO:     {_access(chance)}",
            )[number % 3],
            number % 3 == 2,
        )


def _access(chance: random.Random) -> str:
    port = chance.randint(1024, 65535)
    return f'192.0.2.10:{port} - "POST /v1/chat/completions HTTP/1.1" 200 OK'
