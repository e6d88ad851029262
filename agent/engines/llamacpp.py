"""llama-server's API."""

from urllib.parse import urlencode

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Routes, Tokenize
from agent.engines.fields import Json, count_in, list_in, text_in
from agent.engines.prometheus import Metrics
from agent.schema.scrape import Scrape
from parsers.common.parallel import total_load
from parsers.events import Load

_SLEEP_FLAG = "--sleep-idle-seconds"
_METRICS = Metrics(
    "llamacpp",
    running=("requests_processing",),
    waiting=("requests_deferred",),
    kv_usage=("kv_cache_usage_ratio",),
    progress=("n_decode_total", "prompt_tokens_total", "tokens_predicted_total"),
    served=("tokens_predicted_total",),
)
# It counts no requests, and leaves cached tokens out of its total of prompt tokens.
_ALL_METRICS = _METRICS._replace(tokens={"output_tokens": ("tokens_predicted_total",)})


def _describe(engine: Routes) -> Description | None:
    props = engine.json("/props")
    if text_in(props, "role") == "router":
        model = next((text_in(model, "id") for model in _loaded_models(engine)), None)
        return Description(
            backend="llamacpp",
            model=model,
            version=text_in(props, "build_info"),
            needs_model=model is None,
            role="router",
        )
    slots = count_in(props, "total_slots")
    if slots is None:
        return None
    return Description(
        backend="llamacpp",
        model=text_in(openai.first_model(engine), "id"),
        version=text_in(props, "build_info"),
        context_tokens=count_in(props, "default_generation_settings", "n_ctx"),
        concurrency=slots,
    )


def _loaded_models(router: Routes) -> list[Json]:
    models = list_in(router.json("/v1/models"), "data")
    return [model for model in models if text_in(model, "status", "value") == "loaded"]


def _scrape_router(router: Routes) -> Scrape | None:
    scrapes = []
    for model in _loaded_models(router):
        # A scrape must neither keep a model awake, nor load one that has just been unloaded.
        may_sleep = _SLEEP_FLAG in list_in(model, "status", "args")
        query = "?" + urlencode({"model": text_in(model, "id"), "autoload": "false"})
        if may_sleep or (scrape := _scrape(router, query=query)) is None:
            return None
        scrapes.append(scrape)
    load = total_load([scrape.load for scrape in scrapes]) if scrapes else Load(0, 0)
    return Scrape(load, progress=tuple(step for scrape in scrapes for step in scrape.progress))


def _scrape(engine: Routes, metrics: Metrics = _METRICS, query: str = "") -> Scrape | None:
    """/metrics needs --metrics. The slots show progress too, but not the queue."""
    return metrics.read(engine.text(f"/metrics{query}") or "") or _scrape_slots(engine, query)


def _scrape_lightly(engine: Routes) -> Scrape | None:
    """Each reading of /metrics resets two gauges, which the user's Prometheus would miss."""
    return _scrape_slots(engine) or _METRICS.scrape(engine)


def _scrape_slots(engine: Routes, query: str = "") -> Scrape | None:
    listed = list_in(engine.json(f"/slots{query}"))
    slots = [slot for slot in listed if isinstance(slot, dict) and "is_processing" in slot]
    busy = [slot for slot in slots if slot["is_processing"]]
    tasks = [count_in(slot, "id_task") or 0 for slot in slots]
    progress = tasks.copy()
    for slot in busy:
        token = next(iter(list_in(slot, "next_token")), slot.get("next_token"))
        progress.append(count_in(token, "n_decoded") or 0)
        progress.append(count_in(slot, "n_prompt_tokens_processed") or 0)
    if not slots:
        return None
    return Scrape(Load(running=len(busy)), progress=tuple(progress), served=max(tasks))


DIALECT = Dialect(
    _describe,
    openai.routes(),
    _scrape,
    scrape_all=lambda engine: _scrape(engine, _ALL_METRICS),
    scrape_lightly=_scrape_lightly,
    scrape_router=_scrape_router,
    sleep_settings=(_SLEEP_FLAG, "LLAMA_ARG_SLEEP_IDLE_SECONDS"),
    tokenize=Tokenize("/tokenize", "content"),
    keeps_connections=False,
)
