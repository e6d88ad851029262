"""While one process loads, another's crash is not quoted, and the loader's own failure is."""

import pytest

from tests.support.engines import HEALTHY, loading, serving, traceback
from tests.support.logs import status_of

PROMPT = "my zebra Quokka"
ABORT = ["terminate called after throwing an instance of 'std::runtime_error'", "  what():  {}"]
STEP = ("/env/app/core.py run_engine_core", "/env/app/core.py step")
CRASHES = {
    "a C++ exception": [line.format(PROMPT) for line in ABORT],
    "a Go panic": [f"panic: {PROMPT}"],
    "a step": traceback(f"ValueError: {PROMPT}", *STEP),
    "a thread that loads a tokenizer": traceback(
        f"ValueError: {PROMPT}", "/env/threading.py run", "/env/app/a.py get_tokenizer"
    ),
}
each_crash = pytest.mark.parametrize("crash", CRASHES.values(), ids=CRASHES)


def ollama(message, rest=""):
    return f'time=2026-01-01T00:00:09.000Z level=INFO source=sched.go:1 msg="{message}"{rest}'


def tagged(tag, lines):
    return [f"{tag} {line}" for line in lines]


def vllm_start(server, core):
    return [
        f"(APIServer pid={server}) INFO 03-04 10:00:00 [api.py:1] vLLM API server version 0.11.0",
        f"(EngineCore pid={core}) INFO 03-04 10:00:01 [core.py:1] Initializing a V1 LLM engine (v0.11.0) with config: model='m'",
    ]


def router_child(port):
    return tagged(
        f"[{port}]", ["log_info: verbosity = 3", "srv  load_model: loading model 'b.gguf'"]
    )


VLLM_SERVES = [*vllm_start(10, 11), "(APIServer pid=10) INFO:     Application startup complete."]
ROUTER_SERVES = [
    "main: starting router server, no model will be loaded in this process",
    "main: router server is listening on http://127.0.0.1:8080",
    *router_child(4001),
    "[4001] main: server is listening on http://127.0.0.1:4001",
]
SECOND_MODEL = [*serving("ollama"), ollama("loading model")]


@pytest.mark.parametrize("backend", sorted(HEALTHY.keys() - {"ollama"}))
@each_crash
def test_a_line_without_a_writer_is_not_quoted_beside_an_earlier_start(backend, crash):
    assert "zebra" not in str(status_of([*serving(backend), *loading(backend), *crash]))


@each_crash
@pytest.mark.parametrize(
    ("before", "tag"),
    [
        (SECOND_MODEL, None),
        ([ollama("loading model")], None),
        ([*ROUTER_SERVES, *router_child(4002)], "[4001]"),
        ([*ROUTER_SERVES, *router_child(4002)], None),
        ([*ROUTER_SERVES, *router_child(4002), router_child(4001)[1]], "[4001]"),
        ([*VLLM_SERVES, *vllm_start(20, 21)], "(EngineCore pid=11)"),
        ([*VLLM_SERVES, *vllm_start(20, 21)], "(Worker_TP1 pid=12)"),
        ([*VLLM_SERVES, "INFO:     Shutting down", *vllm_start(20, 21)], "(EngineCore pid=11)"),
    ],
    ids=[
        "Ollama's second model",
        "Ollama without its head",
        "a router's other model",
        "the router itself",
        "a router's model that wakes",
        "the old vLLM",
        "a worker that has been silent",
        "a vLLM that is stopping",
    ],
)
def test_a_serving_process_is_not_quoted_while_another_loads(before, tag, crash):
    backend = "ollama" if before[-1].startswith("time=") else None
    status = status_of([*before, *(tagged(tag, crash) if tag else crash)], backend)
    assert "zebra" not in str(status)


@pytest.mark.parametrize(
    "lines",
    [
        [*SECOND_MODEL, ollama("Load failed", ' error="no such heron"')],
        [*SECOND_MODEL, ollama("loaded runners", " count=1"), "panic: no such heron"],
        [
            *ROUTER_SERVES,
            *router_child(4002),
            *tagged("[4002]", [line.format("no such heron") for line in ABORT]),
        ],
        [
            *VLLM_SERVES,
            *vllm_start(20, 21),
            *tagged("(EngineCore pid=21)", traceback("ValueError: no such heron", *STEP)),
        ],
        [
            *VLLM_SERVES,
            *vllm_start(10, 11),
            *tagged("(EngineCore pid=11)", traceback("ValueError: no such heron", *STEP)),
        ],
        [
            *serving("sglang"),
            *loading("sglang"),
            *traceback(
                "ValueError: no such heron", "/a.py run_scheduler_process", "/a.py load_model"
            ),
        ],
        [
            *serving("llamacpp"),
            "srv  operator(): operator(): cleaning up before exit...",
            *loading("llamacpp"),
            *(line.format("no such heron") for line in ABORT),
        ],
    ],
    ids=[
        "Ollama's record of the load",
        "Ollama's only runner",
        "a router's new model",
        "the new vLLM",
        "a restarted container",
        "a start's frames",
        "llama.cpp after its stop",
    ],
)
def test_the_process_that_loads_is_quoted(lines):
    assert "no such heron" in status_of(lines)["failure"]["message"]
