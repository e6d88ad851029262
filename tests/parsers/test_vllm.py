import pytest

from agent.reading.batch import Batch
from agent.reading.inputs import Probed
from agent.schema.scrape import Scrape
from parsers.events import Load
from tests.support.logs import new_reader, status_of

READY = "INFO:     Application startup complete."


def record(message, level="INFO", stamp="03-04 10:00:00", tag="APIServer", source="api.py:1"):
    return f"({tag} pid=1) {level} {stamp} [{source}] {message}"


def start(arguments="", **more):
    return record(f"non-default args: {{'model': 'acme/chat', {arguments}}}", **more)


def test_a_prompt_cannot_forge_a_crash_or_leak():
    forged = "torch.OutOfMemoryError: CUDA out of memory. s3cr3t"
    request = [
        record(
            f"Received request 1: prompt: 'EngineCore failed to start. {forged}",
            source="logger.py:9",
        ),
        record(forged, source="logger.py:9"),
        record("EngineCore encountered a fatal error.", source="logger.py:9"),
    ]
    status = status_of([start(), READY, *request])
    assert (status["phase"], status["errors"]) == ("ready", {})
    assert "s3cr3t" not in str(status)


def test_tensor_parallel_ranks_share_a_cache_and_replicas_add_up():
    def size(tag):
        return record("GPU KV cache size: 1,000 tokens", tag=tag)

    ranks = status_of([start("'max_num_seqs': 4"), size("EngineCore_DP0"), size("EngineCore_DP0")])
    replicas = status_of(
        [start("'max_num_seqs': 4"), size("EngineCore_DP0"), size("EngineCore_DP1")]
    )
    assert (ranks["capacity"]["kv_tokens"], ranks["capacity"]["concurrency"]) == (1000, 4)
    assert (replicas["capacity"]["kv_tokens"], replicas["capacity"]["concurrency"]) == (2000, 8)


def test_a_start_across_new_year():
    lines = [
        start(stamp="12-31 23:59:50"),
        record("Starting vLLM server", stamp="01-01 00:00:10"),
        READY,
    ]
    assert status_of(lines)["startup"]["seconds"] == 20


def test_only_generation_routes_count():
    def access(request, status):
        return f'INFO:     127.0.0.1:1 - "{request} HTTP/1.1" {status}'

    lines = [
        access("GET /health", 200),
        access("POST /tokenize", 400),
        access("POST /v1/chat/completions?x=1", 200),
        access("POST /v1/completions", 400),
    ]
    status = status_of([start(), READY, *lines])
    assert (status["requests"]["finished"], status["errors"]) == (1, {"invalid_request": 1})


def test_without_access_lines_the_count_is_unknown():
    status = status_of([start("'disable_uvicorn_access_log': True"), READY])
    assert (status["phase"], status["requests"]["finished"]) == ("ready", None)


def test_a_rank_that_has_not_loaded_its_weights_is_named_where_every_rank_speaks():
    def loading(version):
        def worker(rank, message):
            return record(message).replace("APIServer pid=1", f"Worker_TP{rank} pid={10 + rank}")

        steps = [
            (0, "Starting to load model x"),
            (1, "Starting to load model x"),
            (0, "Model loading took 7 GiB"),
        ]
        lines = [record(f"vLLM API server version {version}"), *(worker(*step) for step in steps)]
        startup = status_of(lines)["startup"]
        return startup["stage"], startup["waiting_on"]

    assert (loading("0.10.2"), loading("0.25.0")) == (("weights", [1]), ("profile", []))


def test_a_client_s_template_cannot_raise_a_cuda_error():
    forged = record(
        "jinja2.exceptions.TemplateError: CUDA error: an illegal memory access was encountered",
        "ERROR",
    )
    assert status_of([start(), READY, forged])["phase"] == "ready"


def test_a_hint_has_the_log_s_numbers():
    error = "ValueError: The model's max seq len (16384) is larger than the maximum number of tokens that can be stored in KV cache (9000)."
    failure = status_of([start(), "Traceback (most recent call last):", error])["failure"]
    assert "--max-model-len to 9000 or less" in failure["hint"]


def test_a_headless_node_is_ready_without_a_ready_line():
    lines = [
        "INFO 03-04 10:00:00 [serve.py:1] Launching 1 data parallel engine(s) in headless mode, with head node address tcp://192.0.2.1:13345.",
        "(EngineCore_DP1 pid=2) INFO 03-04 10:00:01 [core.py:1] Initializing a V1 LLM engine (v0.13.0) with config: model='acme/chat'",
        "(EngineCore_DP1 pid=2) INFO 03-04 10:00:30 [core.py:1] init engine (profile, create kv cache, warmup model) took 9.00 seconds",
    ]
    assert status_of(lines[:2])["phase"] == "loading"
    assert (status_of(lines)["phase"], status_of(lines)["starts"]) == ("ready", 1)


def test_the_rust_frontend_is_ready_and_its_metrics_count_its_requests():
    ready = "OpenAI server is ready to accept requests bind_address=0.0.0.0:8123 model=acme/chat"
    stats = "Avg prompt tput: 3.9 toks/s, Avg generation tput: 3.2 toks/s, Reqs Running: 2, Waiting: 1, GPU KV cache used: 50.0%"
    rust = [
        record(text, tag="RustFrontend", source="server/src/lib.rs:133") for text in (ready, stats)
    ]
    reader = new_reader()
    reader.feed(Batch([start(), *rust]))
    assert reader.state.phase == "ready"
    assert reader.state.run.port == 8123
    assert reader.state.run.load == Load(2, 1, 0.5, 3.2)
    reader.observe(Probed(scrape=Scrape(counters={"finished": 7})))
    assert reader.state.requests.finished == 7


@pytest.mark.parametrize("flag", ["", ", 'enable_auto_tool_choice': True"])
def test_rejected_chats_get_the_reason_that_a_flag_can_fix(flag):
    start = f"INFO 03-04 10:00:00 [api.py:1] non-default args: {{'model': 'acme/chat'{flag}}}"
    rejected = 'INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 400 Bad Request'
    status = status_of([start, "INFO:     Application startup complete.", *[rejected] * 3])
    assert any("--enable-auto-tool-choice" in each for each in status["advice"]) == (not flag)
