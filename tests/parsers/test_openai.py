"""Any OpenAI-compatible server, from the access lines of the usual web servers."""

import pytest

from agent.reading.batch import Batch
from tests.support.logs import document, golden_lines, new_reader, status_of

FORMATS = {
    "uvicorn": 'INFO:     10.0.0.7:41006 - "POST {} HTTP/1.1" {} OK',
    "gin": '[GIN] 2026/12/25 - 05:45:46 | {1} |  3.16s |       10.0.0.7 | POST     "{0}"',
    "common": '10.0.0.7 - - [31/Dec/2026:10:00:00 +0000] "POST {} HTTP/1.1" {} 512',
    "combined": '10.0.0.7 - ann [31/Dec/2026:10:00:00 +0000] "POST {} HTTP/2.0" {} 5 "-" "curl/8"',
    "a logger's": '2026-12-31 10:00:00,100 INFO access: 10.0.0.7 "POST {}?x=1 HTTP/1.1" {} -',
}
REQUESTS = [
    ("/v1/chat/completions", 200),
    ("/v1/completions", 500),
    ("/v1/embeddings", 200),
    ("/v1/responses", 429),
    ("/v1/completions", 400),
    ("/admin", 500),
]


@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("name", FORMATS)
def test_each_request_is_counted(name, repeats):
    status = status_of([FORMATS[name].format(*request) for request in REQUESTS] * repeats)
    assert (status["backend"], status["phase"], status["lines"]["gaps"]) == ("openai", "ready", 0)
    counts = {"arrivals": 5, "finished": 1, "embeddings": 1, "failed": 2, "invalid": 1}
    assert {name: status["requests"][name] / repeats for name in counts} == counts


def test_a_known_engine_s_own_lines_take_over():
    reader = new_reader()
    reader.feed(Batch([FORMATS["uvicorn"].format(*REQUESTS[0])]))
    assert document(reader)["backend"] == "openai"
    reader.feed(Batch(golden_lines("vllm/healthy")))
    alone, status = status_of(golden_lines("vllm/healthy")), document(reader)
    assert (status["backend"], status["capacity"]) == ("vllm", alone["capacity"])
    assert status["requests"]["finished"] == alone["requests"]["finished"] + 1
