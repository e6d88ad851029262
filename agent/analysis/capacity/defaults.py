"""An engine's slots and KV cache, by its flags or its defaults, where it does not state them."""

import re
from collections.abc import Mapping

from agent.engines.catalog import ENGINES
from agent.schema.hardware import engine_gpus
from agent.schema.setup import EngineSetup
from parsers.events import Setting

_SLOT_FLAGS = ("--max-num-seqs", "--max-running-requests")
_VLLM_SLOTS = 256
_VLLM_SLOTS_ON_LARGE_GPUS = 1024
_LARGE_GPU_BYTES = 70 * 2**30
# vLLM's second engine came with the larger default, which later versions keep for large GPUs.
_LARGER_SINCE = (0, 8, 0)
_BY_MEMORY_SINCE = (0, 8, 5)
_NOT_ON_A100_SINCE = (0, 9, 0)
_VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)")


def count_of(flags: Mapping[str, Setting] | None, name: str) -> int | None:
    """The value of a flag, if that is a positive whole number."""
    value = str((flags or {}).get(name))
    return int(value) or None if value.isdecimal() else None


def slots_in(flags: Mapping[str, Setting] | None) -> int | None:
    """The number of requests that the engine's command line lets it run at once."""
    slots = next(filter(None, (count_of(flags, name) for name in _SLOT_FLAGS)), None)
    # vLLM's flag is for each replica, and SGLang's replicas have a flag of another name.
    return slots and slots * (count_of(flags, "--data-parallel-size") or 1)


def default_slots(setup: EngineSetup) -> int | None:
    """vLLM's default for its version and its GPU. The other engines state their slots."""
    numbers = _VERSION.match(setup.version or "")
    gpu = next(iter(engine_gpus(list(setup.gpus))), None)
    spec = ENGINES.get(setup.backend or "")
    if spec is None or not spec.default_slots_follow_gpu:
        return None
    if numbers is None or gpu is None or gpu.memory_total is None:
        return None
    version = tuple(map(int, numbers.groups()))
    is_large = gpu.memory_total >= _LARGE_GPU_BYTES and not gpu.mig_uuids
    if version >= _NOT_ON_A100_SINCE and "a100" in (gpu.name or "").lower():
        is_large = False
    if version < _BY_MEMORY_SINCE:
        is_large = version >= _LARGER_SINCE
    return replicas_of(setup) * (_VLLM_SLOTS_ON_LARGE_GPUS if is_large else _VLLM_SLOTS)


def replicas_of(setup: EngineSetup) -> int:
    """The number of vLLM's data-parallel replicas, each of which has the slots of its flag."""
    logged = count_of(setup.settings, "data_parallel_size")
    return logged or count_of(setup.flags, "--data-parallel-size") or 1


def shares_its_cache(flags: Mapping[str, Setting]) -> bool:
    """Whether llama-server's slots share one context, as they do unless their number is given."""
    return "--kv-unified" in flags or count_of(flags, "--parallel") is None
