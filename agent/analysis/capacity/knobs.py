"""Each engine's flags that limit its batch or its cache, or that turn a speed-up off."""

from typing import NamedTuple


class Knobs(NamedTuple):
    # The number of requests that it runs at once.
    slots: str
    # Flags whose value is in proportion to the size of the KV cache.
    cache_sizes: tuple[str, ...] = ()
    # The share of the GPU's memory that the weights and the cache take together.
    memory_share: str | None = None
    # What to set for a cache whose tokens take half the memory.
    smaller_type: str | None = None
    # The size of the context of all slots together, which must grow with their number.
    whole_context: str | None = None


KNOBS = {
    "vllm": Knobs(
        "--max-num-seqs",
        ("--num-gpu-blocks-override", "--kv-cache-memory-bytes", "VLLM_CPU_KVCACHE_SPACE"),
        "--gpu-memory-utilization",
        "--kv-cache-dtype fp8",
    ),
    "sglang": Knobs(
        "--max-running-requests",
        ("--max-total-tokens",),
        "--mem-fraction-static",
        "--kv-cache-dtype fp8_e4m3",
    ),
    "llamacpp": Knobs(
        "--parallel",
        smaller_type="--cache-type-k q8_0 --cache-type-v q8_0",
        whole_context="--ctx-size",
    ),
    "ollama": Knobs("OLLAMA_NUM_PARALLEL"),
}

_NO_CACHE = (
    "Every prompt is computed in full, even a system prompt or the earlier turns of a chat. The "
    "gain depends on how much of your prompts repeats."
)
_NO_GRAPHS = "It turns CUDA graphs off, which slows decoding on a GPU."
# No number comes with these, since the engine cannot be measured without them.
SLOW_SWITCHES = {
    "--no-cont-batching": (
        "It turns continuous batching off, so a new request waits until no reply is being "
        "generated, even if a slot is free."
    ),
    "--no-enable-chunked-prefill": "A long prompt holds up every reply until it is computed.",
    "--disable-overlap-schedule": "The GPU stands idle while each batch is being prepared.",
    "--no-cache-prompt": _NO_CACHE,
    "--no-enable-prefix-caching": _NO_CACHE,
    "--disable-radix-cache": _NO_CACHE,
    "--enforce-eager": _NO_GRAPHS,
    "--disable-cuda-graph": _NO_GRAPHS,
    "--disable-decode-cuda-graph": _NO_GRAPHS,
}
