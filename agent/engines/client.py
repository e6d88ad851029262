"""The short questions to an engine: are you there, what are you, how busy are you."""

from collections.abc import Sequence

import msgspec
import orjson
import requests
from prometheus_client.parser import text_string_to_metric_families

from agent.core.errors import CommandError
from agent.core.network import explain
from agent.engines.dialect import Description, Json
from agent.engines.registry import DIALECTS
from parsers.redact import redact

TIMEOUT = 3.0


class EngineError(CommandError):
    pass


def auth_headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


class EngineClient:
    def __init__(self, url: str, api_key: str | None, timeout: float = TIMEOUT) -> None:
        self.url, self._timeout = url, timeout
        self._session = requests.Session()
        # The engine is a neighbour: no proxy should see its key or add to its timings.
        self._session.trust_env = False
        self._session.headers.update(auth_headers(api_key))

    def check_health(self, backend: str) -> None:
        path = DIALECTS[backend].health_path
        status = self._get(path).status_code
        # A refusal comes from a live server too, and `describe` reports the missing key.
        if status >= 500:
            raise EngineError(f"{self.url}{path} answers HTTP {status}")

    def describe(self, backend: str | None, model: str | None = None) -> Description:
        # A proxy in front of an engine may pass on nothing but the OpenAI routes.
        names = dict.fromkeys((backend, "openai")) if backend else DIALECTS
        for name in names:
            if found := DIALECTS[name].describe(self._get_json):
                return msgspec.structs.replace(
                    found, backend=backend or name, version=found.version and redact(found.version)
                )
        if backend == "openai" and model:  # a server need not list its models
            return Description(backend=backend, model=model)
        expected = backend or "any known engine"
        raise EngineError(f"{self.url} does not answer as {expected} does; check --engine-url")

    def open_requests(self, gauges: Sequence[str]) -> int | None:
        """None if the engine does not publish these gauges."""
        reply = self._get("/metrics")
        if not reply.ok:
            return None
        wanted = [line for line in reply.text.splitlines() if line.startswith(tuple(gauges))]
        try:
            families = list(text_string_to_metric_families("\n".join(wanted)))
            values = [s.value for each in families for s in each.samples if s.name in gauges]
            return round(sum(values)) if values else None
        except (ValueError, OverflowError):
            return None

    def _get_json(self, path: str) -> Json | None:
        reply = self._get(path)
        if reply.status_code in (401, 403):
            raise EngineError(
                f"{self.url} refuses us (HTTP {reply.status_code}); "
                "set ENGINEWATCH_ENGINE_API_KEY to its key"
            )
        if reply.status_code == 503:
            raise EngineError(f"{self.url} is not ready (HTTP 503); wait until it has loaded")
        try:
            document = orjson.loads(reply.content) if reply.status_code == 200 else None
        except orjson.JSONDecodeError:
            return None
        return document if isinstance(document, dict) else None

    def _get(self, path: str) -> requests.Response:
        try:
            return self._session.get(self.url + path, timeout=self._timeout, allow_redirects=False)
        except requests.RequestException as error:
            raise EngineError(f"{self.url} does not answer: {explain(error)}") from error
