"""The two web UIs' APIs. Their health routes answer even when no model has loaded."""

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Json, Route, Routes, text_in

_COMPLETIONS = openai.ROUTES[0]


def _describe_ooba(engine: Routes) -> Description | None:
    model = text_in(engine.json("/v1/internal/model/info"), "model_name")
    return Description(backend="ooba", model=model) if model not in (None, "None") else None


def _ooba_completion(model: str | None, prompt: str, output_tokens: int) -> Json:
    return _COMPLETIONS.body(model, prompt, output_tokens) | {"ban_eos_token": True}


def _describe_a1111(engine: Routes) -> Description | None:
    model = text_in(engine.json("/sdapi/v1/options"), "sd_model_checkpoint")
    return Description(backend="a1111", model=model) if model else None


OOBA = Dialect(
    _describe_ooba,
    (Route(_COMPLETIONS.path, _ooba_completion, _COMPLETIONS.read_event),),
    health_path="/v1/internal/health",
)
A1111 = Dialect(_describe_a1111, routes=(), health_path="/internal/ping")
