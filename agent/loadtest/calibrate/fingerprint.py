"""What a calibration's result belongs to. When any of it changes, the result is stale."""

import itertools
from collections.abc import Iterator

from agent.loadtest.calibrate.plan import Plan
from agent.schema.hardware import Gpu
from agent.schema.setup import EngineSetup
from parsers.redact import redact


def fingerprint(plan: Plan, setup: EngineSetup) -> str:
    """The set-up is the log's, since the API may give only an alias of the model."""
    engine = plan.engine
    options = plan.options
    return setup.calibration_key(
        (engine.backend, engine.version, engine.model, engine.context_tokens, engine.concurrency),
        (options.model, options.input_tokens, options.output_tokens),
        (options.slo_ttft, options.slo_tpot, options.max_concurrency),
    )


def earlier_fingerprints(plan: Plan, setup: EngineSetup, all_gpus: list[Gpu]) -> Iterator[str]:
    """Yield those that the same engine may have had when less of it was known."""
    # Earlier releases missed the model in some logs, and llama.cpp's "unified" in others.
    models = (setup.model, plan.engine.model and redact(plan.engine.model))
    without_unified = {name: value for name, value in setup.settings.items() if name != "unified"}
    # The engine's own GPUs cannot always be told from the machine's others.
    choices = itertools.product(models, (setup.settings, without_unified), (setup.gpus, all_gpus))
    for model, settings, gpus in choices:
        known = setup._replace(model=model, settings=settings, flags=None, gpus=gpus)
        yield fingerprint(plan, known)
