"""The API of any server that has the OpenAI routes."""

from agent.engines.base import Dialect
from agent.engines.dialect import Description, Routes
from agent.engines.fields import Json, count_in, text_in


class AnyServerDialect(Dialect):
    def recognises(self, engine: Routes, model: Json | None) -> bool:
        return model is not None

    def describe(self, engine: Routes) -> Description | None:
        if found := super().describe(engine):
            return found
        # Text Embeddings Inference has /v1/embeddings, and lists its model only here.
        info = engine.json("/info")
        if text_in(info, "model_type", "embedding", "pooling") is None:
            return None
        return Description(
            backend=self.spec.name,
            model=text_in(info, "model_id"),
            version=text_in(info, "version"),
            context_tokens=count_in(info, "max_input_length"),
            role="embedding",
        )
