"""What a calibration's result belongs to. When any of it changes, the result is stale."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from agent.loadtest.calibrate.plan import Plan
from agent.schema.hardware import Gpu, engine_gpus
from parsers.events import Setting
from parsers.redact import redact


def fingerprint(
    plan: Plan,
    model: str | None,
    settings: Mapping[str, Setting],
    gpus: Sequence[Gpu],
    flags: Mapping[str, Setting] | None = None,
) -> str:
    """`model` and `settings` are the log's: the API may give only an alias."""
    engine, options = plan.engine, plan.options
    # The KV cache's size is left out: it follows free memory, and differs from start to start.
    parts = (
        (engine.backend, engine.version, engine.model, engine.context_tokens, engine.concurrency),
        (model, settings),
        sorted((gpu.uuid or gpu.id or "", gpu.power_limit or 0) for gpu in gpus),
        (options.model, options.input_tokens, options.output_tokens),
        (options.slo_ttft, options.slo_tpot, options.max_concurrency),
        *(() if flags is None else (flags,)),
    )
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]


def earlier_fingerprints(
    plan: Plan, model: str | None, settings: Mapping[str, Setting], gpus: list[Gpu]
) -> Iterator[str]:
    """Those that the same engine may have had when less of it was known, as before an upgrade."""
    # Earlier releases missed the model in some logs, and llama.cpp's "unified" in others.
    models = (model, plan.engine.model and redact(plan.engine.model))
    without_unified = {name: value for name, value in settings.items() if name != "unified"}
    # The engine's own GPUs cannot always be told from the machine's others.
    for known in itertools.product(models, (settings, without_unified), (engine_gpus(gpus), gpus)):
        yield fingerprint(plan, *known)
