"""HTTP access lines, and what a status says about a request."""

from typing import NamedTuple

from parsers.events import Embedded, ErrorKind, Finished, Rejected, Slept
from parsers.patterns import any_of, regex

# 192.0.2.10:41006 - "POST /v1/chat/completions HTTP/1.1" 200 OK
_UVICORN = regex(r'\S{0,100} - "([A-Z]{3,7}) ([^\s?]*+)\S*+ HTTP/[\d.]+" (\d{3})')
# 192.0.2.10 - - [31/Dec/2026:10:00:00 +0000] "POST /v1/completions HTTP/1.1" 200 512 "-" "curl/8.5.0"
# The same after any logger's prefix, which also covers uvicorn's line.
_COMMON = regex(r'[^"]{0,300}+"([A-Z]{3,7}) ([^\s?"]*+)[^\s"]*+ HTTP/[\d.]+" (\d{3})\b')
# [GIN] 2026/12/25 - 05:45:46 | 200 |  3.167317572s |       127.0.0.1 | POST     "/v1/completions"
_GIN = regex(
    r"\[GIN\] [\d/]{10} - [\d:]{8} \| +(\d{3}) +\| +(\S{1,40}) \|[^|]{0,80}\|"
    r' +([A-Z]{3,7}) +"([^"?]{0,300})'
)
_GO_DURATION = regex(r"(\d{1,12}(?:\.\d+)?)(ns|[µμu]s|ms|s|m|h)")
_SECONDS_PER = {"ns": 1e-9, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_GENERATION_ROUTES = (
    "/completions",
    "/generate",
    "/api/chat",
    "/v1/responses",
    "/v1/messages",
    "/invocations",
    "/txt2img",
    "/img2img",
)
_EMBEDDING_ROUTES = (
    "/embed",
    "/embedding",
    "/embeddings",
    "/rerank",
    "/reranking",
    "/score",
    "/classify",
    "/pooling",
    "/encode",
)
# vLLM's and SGLang's routes that stop and resume all work.
_SLEEP_ROUTES = {
    **dict.fromkeys(("/sleep", "/pause", "/pause_generation", "/release_memory_occupation"), True),
    **dict.fromkeys(
        ("/wake_up", "/resume", "/continue_generation", "/resume_memory_occupation"), False
    ),
}
# For the fast path: the usual access lines of uvicorn, for a generation and for a probe.
GENERATION_ROUTE = rf"(?:/v1/chat|/v1|){any_of(*_GENERATION_ROUTES)}"
_CLIENT = r'INFO: ++[.-z]{0,100}+ - "'
ROUTINE_SUCCESS = rf'{_CLIENT}POST {GENERATION_ROUTE} HTTP/1\.[01]" 200 OK'
ROUTINE_PROBE = rf'{_CLIENT}GET /(?:health\w*|metrics|ping|v1/models) HTTP/1\.[01]" 200 OK'
_KINDS: dict[int, ErrorKind] = {
    408: "timeout",
    429: "overloaded",
    499: "cancelled",
    503: "overloaded",
    504: "timeout",
}


def kind_of_status(status: int) -> ErrorKind:
    return _KINDS.get(status, "invalid_request" if status < 500 else "server_error")


class Access(NamedTuple):
    method: str
    route: str
    status: int
    seconds: float | None = None

    @property
    def generates(self) -> bool:
        return self.method == "POST" and self.route.rstrip("/").endswith(_GENERATION_ROUTES)

    @property
    def embeds(self) -> bool:
        return self.method == "POST" and self.route.rstrip("/").endswith(_EMBEDDING_ROUTES)

    @property
    def sleep(self) -> Slept | None:
        is_done = self.status == 200 and self.route in _SLEEP_ROUTES
        return Slept(_SLEEP_ROUTES[self.route]) if is_done else None

    def outcome(self, *, serving: bool) -> Finished | Embedded | Rejected | None:
        """A 5xx from an engine that is not serving is part of its failure or its stop."""
        generates = self.generates
        if not (generates or self.embeds):
            return None
        if 200 <= self.status < 300:
            return Finished(e2e=self.seconds) if generates else Embedded(e2e=self.seconds)
        if 400 <= self.status < 500 or (self.status >= 500 and serving):
            return Rejected(kind_of_status(self.status))
        return None


def read_access(message: str) -> Access | None:
    """Of uvicorn's line, without its level."""
    found = _UVICORN.match(message)
    return Access(found[1], found[2], int(found[3])) if found else None


def read_gin(line: str) -> Access | None:
    found = _GIN.match(line)
    return Access(found[3], found[4], int(found[1]), go_seconds(found[2])) if found else None


def read_any_access(line: str) -> Access | None:
    """Of a whole line of uvicorn or gin, or one in the common log format."""
    found = _COMMON.match(line)
    return Access(found[1], found[2], int(found[3])) if found else read_gin(line)


def go_seconds(text: str) -> float | None:
    """Of a duration as Go prints it, such as 1m3.2s."""
    parts = _GO_DURATION.findall(text)
    seconds = sum(float(value) * _SECONDS_PER.get(unit, 1e-6) for value, unit in parts)
    return seconds if parts else None
