"""The two web UIs' APIs. Their health routes answer even when no model has loaded."""

from msgspec.structs import asdict

from agent.engines import openai
from agent.engines.dialect import Description, Dialect, Routes, Tokenize
from agent.engines.fields import Json, text_in
from agent.engines.generation import Ask, Chunk, Route


def _describe_ooba(engine: Routes) -> Description | None:
    model = text_in(engine.json("/v1/internal/model/info"), "model_name")
    return Description(backend="ooba", model=model) if model not in (None, "None") else None


def _describe_a1111(engine: Routes) -> Description | None:
    model = text_in(engine.json("/sdapi/v1/options"), "sd_model_checkpoint")
    # One lock serves its requests in turn.
    return Description(backend="a1111", model=model, concurrency=1) if model else None


def _txt2img(ask: Ask) -> Json:
    image = asdict(ask.sampling.image)
    return {"prompt": ask.prompt, **image, "batch_size": 1, "send_images": False}


def _read_image(reply: Json) -> Chunk:
    is_made = "info" in reply or "images" in reply
    return Chunk(is_last=is_made, error="server_error" if reply.get("error") else None)


OOBA = Dialect(
    _describe_ooba,
    openai.routes(lambda ask: {"ban_eos_token": ask.sampling.ignore_eos}),
    health_path="/v1/internal/health",
    tokenize=Tokenize("/v1/internal/encode", "text"),
)
A1111 = Dialect(
    _describe_a1111,
    (Route("native", "/sdapi/v1/txt2img", _txt2img, _read_image, makes_images=True),),
    health_path="/internal/ping",
)
