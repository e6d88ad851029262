"""Names what differs between the set-ups of two groups of workers."""

from collections.abc import Sequence

from agent.control.fleet.bounds import MAX_TEXT
from agent.control.fleet.views import WorkerView
from agent.control.rollouts.records import SetupDifference
from agent.render.units import listed, number
from agent.schema.status import LiveStatus

Member = tuple[WorkerView, LiveStatus]
_MAX_DIFFERENCES = 40
_MAX_VALUES = 3
# The KV cache's size follows free memory, and differs a little from start to start.
_SAME_CACHE = 1.1
_KV_CACHE = "KV cache tokens"
_NOT_SET = "not set"


def differences(baseline: Sequence[Member], candidate: Sequence[Member]) -> list[SetupDifference]:
    statuses = [status for _, status in (*baseline, *candidate)]
    # A flag is missing only from a command line that was read.
    has_flags = all(
        any(status.flags is not None for _, status in group) for group in (baseline, candidate)
    )
    old, new = ([_facts(*member, has_flags) for member in group] for group in (baseline, candidate))
    names = dict.fromkeys(name for facts in (*old, *new) for name in facts)
    caches = [tokens for status in statuses if (tokens := status.capacity.kv_tokens)]
    if caches and max(caches) < _SAME_CACHE * min(caches):
        del names[_KV_CACHE]
    found = [SetupDifference(name, _values(old, name), _values(new, name)) for name in names]
    return [one for one in found if one.baseline != one.candidate][:_MAX_DIFFERENCES]


def summary(found: Sequence[SetupDifference]) -> str:
    """Return the differences as in "engine: vLLM 0.31 to vLLM 0.32"."""
    changes = (f"{d.name}: {d.baseline or _NOT_SET} to {d.candidate or _NOT_SET}" for d in found)
    return "; ".join(changes)[:MAX_TEXT]


def _facts(worker: WorkerView, status: LiveStatus, has_flags: bool) -> dict[str, str]:
    limits = status.capacity
    counts = {
        "requests at once": limits.concurrency,
        "context tokens": limits.context_tokens,
        "prefill tokens": limits.prefill_tokens,
        _KV_CACHE: limits.kv_tokens,
    }
    facts: dict[str, object] = {
        "engine": worker.engine,
        "model": worker.digest.model_source,
        **((status.flags or {}) if has_flags else {}),
        **status.settings,
        **{name: number(count) for name, count in counts.items() if count},
        "GPUs": worker.gpus,
        "GPU power limit, in watts": worker.digest.hardware.power_limit,
        "CPUs": None if worker.gpus else worker.digest.hardware.cpus,
    }
    return {name[:100]: _text(value) for name, value in facts.items() if value is not None}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)[:MAX_TEXT]


def _values(group: Sequence[dict[str, str]], name: str) -> str | None:
    values = sorted({facts[name] for facts in group if name in facts})
    return listed(values, _MAX_VALUES) if values else None
