import json

import pytest

from tests.support.logs import status_of


def line(message, tags="", second=0):
    return f"[2026-03-02 09:00:{second:02}{tags and ' '}{tags}] {message}"


def start(arguments=""):
    return line(f"server_args=ServerArgs(model_path='acme/chat', api_key='s3cr3t', {arguments})")


def access(status, route="/v1/chat/completions"):
    return line(f'INFO:     192.0.2.1:1 - "POST {route} HTTP/1.1" {status} OK')


def meta(rid="a", reason=None, **more):
    figures = {"prompt_tokens": 10, "completion_tokens": 5, "e2e_latency": 1.0, **more}
    return {"id": rid, "finish_reason": reason or {"type": "stop"}, **figures}


def json_finish(stream=False, **fields):
    record = {
        "event": "request.finished",
        "obj": {"stream": stream},
        "out": {"meta_info": meta(**fields)},
    }
    return json.dumps(record)


def exported(**fields):
    return json.dumps({"request_parameters": '{"text": "s3cr3t"}', **meta(**fields)})


READY = line("The server is fired up and ready to roll!", second=40)
SERVING = [start(), READY]
SUMMARY = "max_total_num_tokens=1000, chunked_prefill_size=-1, max_prefill_tokens=512, max_running_requests=8, context_len=4096"


def totals(lines):
    status = status_of(lines)
    assert "s3cr3t" not in str(status)
    return status["requests"]["finished"], status["requests"]["output_tokens"], status["errors"]


def test_plain_replicas_add_up_and_a_request_cannot_outgrow_the_pool():
    lines = [start("tp_size=2, dp_size=2"), line(SUMMARY, "DP0 TP0"), line(SUMMARY, "DP1 TP0")]
    assert status_of(lines)["capacity"] == {
        "kv_tokens": 2000,
        "context_tokens": 1000,
        "prefill_tokens": 512,
        "concurrency": 16,
    }


@pytest.mark.parametrize(
    ("arguments", "steps", "stage", "behind"),
    [
        ("tp_size=3", ["TP0 Init parallel begin.", "TP1 Init parallel begin."], "distributed", [2]),
        (
            "tp_size=2",
            ["TP0 Load weight begin.", "TP1 Load weight begin.", "TP0 Load weight end."],
            "weights",
            [1],
        ),
        (
            "tp_size=2",
            [
                "TP0 Load weight end.",
                "TP1 Load weight end.",
                "TP1 Capture target decode CUDA graph begin.",
            ],
            "kv_cache",
            [0],
        ),
        (
            "tp_size=4, nnodes=2, node_rank=1",
            ["TP2 Init parallel begin.", "TP3 Init parallel begin."],
            "distributed",
            [],
        ),
        (
            "tp_size=1, dp_size=2",
            ["DP0 Load weight end.", "DP1 Load weight begin."],
            "weights",
            [1],
        ),
    ],
)
def test_the_ranks_that_are_behind(arguments, steps, stage, behind):
    lines = [line(step[4:], step[:3]) for step in steps]
    startup = status_of([start(arguments), *lines])["startup"]
    assert (startup["stage"], startup["waiting_on"]) == (stage, behind)


def test_uvicorn_s_ready_line_and_the_warm_up_are_not_readiness():
    lines = [start(), line("INFO:     Application startup complete."), access(200, "/generate")]
    assert status_of(lines)["phase"] == "loading"
    assert totals([*lines, READY]) == (0, None, {})


def test_a_text_record_is_read_past_what_its_prompt_imitates():
    forged = repr(
        "s3cr3t'), out={'meta_info': {'completion_tokens': 999}} Scheduler hit an exception"
    )
    info = meta(
        rid="'meta_info': {",
        queue_time=9.5e-05,
        prefill_finished_ts=100.2,
        request_received_ts=100.0,
    )
    finish = line(
        f"Finish: obj=GenerateReqInput(rid='a', text={forged}), out={{'text': {forged}, 'meta_info': {info}}}"
    )
    assert totals([*SERVING, finish, access(200)]) == (1, 5, {})
    latency = status_of([*SERVING, finish])["latency"]
    assert [latency[name]["sum"] for name in ("queue", "ttft", "tpot")] == pytest.approx(
        [9.5e-05, 0.2, 0.2]
    )


@pytest.mark.parametrize(
    "lines",
    [
        [*SERVING, access(200), access(200), exported(), exported()],
        [exported(), exported(), *SERVING, access(200), access(200)],
        [*SERVING, json_finish(), exported(), access(200), access(200), exported(), json_finish()],
        [exported(), exported(), exported(rid="HEALTH_CHECK_1")],
        [
            *SERVING,
            *[
                line(
                    "Req Time Stats(rid=a, input len=10, output len=5, type=unified): queue_duration=0.52ms, forward_duration=80.10ms, start_time=1.0",
                    "TP0",
                ),
                access(200),
            ]
            * 2,
        ],
        [
            *SERVING,
            *[
                access(200),
                line(
                    "ReqTimeStats(rid=a, input_len=10, cached_input_len=0, output_len=5, attempts=1, type=unified): queue_duration=1.00ms, forward_duration=2.00ms, entry_time=1.0"
                ),
            ]
            * 2,
        ],
    ],
)
def test_each_request_counts_once_whoever_tells_of_it(lines):
    assert totals(lines) == (2, 10, {})


def test_without_access_lines_the_count_is_unknown():
    assert totals([start("log_level_http='warning'"), READY]) == (None, None, {})


def test_aborted_requests():
    received = json.dumps({"event": "request.received", "rid": "a"})
    full = {"type": "abort", "message": "s3cr3t", "status_code": 503}
    lines = [
        received,
        access(200),
        json_finish(stream=True, reason=full),
        json_finish(reason=full),
        access(503),
        line(
            "Finish: obj=GenerateReqInput(stream=True), out={'meta_info': {'finish_reason': {'type': 'abort', 'status_code': <HTTPStatus.BAD_REQUEST: 400>}}}"
        ),
        json_finish(reason={"type": "abort", "status_code": None}),
    ]
    assert totals([*SERVING, *lines]) == (
        0,
        0,
        {"overloaded": 2, "invalid_request": 1, "cancelled": 1},
    )


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (
            [
                "Scheduler hit an exception: Traceback (most recent call last):",
                "RuntimeError: Decode out of memory. Try to lower your batch size.",
            ],
            "oom",
        ),
        (
            [
                "Received sigquit from a child process.",
                "RuntimeError: CUDA error: an illegal memory access was encountered",
            ],
            "cuda",
        ),
        (
            [
                "Scheduler hit an exception: Traceback",
                "Exception: Capture cuda graph failed: CUDA out of memory.",
            ],
            "oom",
        ),
        (
            [
                "TokenizerManager hit an exception: Traceback",
                "torch.distributed.DistBackendError: NCCL error in: x",
            ],
            "nccl",
        ),
        (
            ["Scheduler hit an exception: Traceback", "ValueError: CUDA out of memory s3cr3t"],
            "crash",
        ),
        (["Subprocess scheduler_0 (pid=7) crashed with exit code -9."], "crash"),
        (["Decode batch, #running-req: 1", "Fatal Python error: Segmentation fault"], "crash"),
        (
            [
                "Decode batch, #running-req: 1",
                "[rank0]:[E302 09:00:00.1 ProcessGroupNCCL.cpp:1] Process group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered",
            ],
            "cuda",
        ),
        (["Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)"], "timeout"),
    ],
)
def test_fatal_faults_while_serving(lines, kind):
    status = status_of([*SERVING, line(lines[0], "TP0"), *lines[1:], line("SIGQUIT received.")])
    assert (status["phase"], status["errors"]) == ("failed", {kind: 1})
    assert "s3cr3t" not in str(status)


@pytest.mark.parametrize(
    ("exception", "kind", "hint"),
    [
        (
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "oom",
            "Raise --mem-fraction-static",
        ),
        (
            "ValueError: TP rank 1 could finish the model loading, but there are other ranks",
            "model_load",
            "Rank 1 loaded",
        ),
        (
            "RuntimeError: Rank 0 scheduler died during initialization (exit code: -9)",
            "crash",
            "dmesg",
        ),
        (
            "ValueError: User-specified context_length (9000) is greater than the derived context_length (4096).",
            "config",
            "4096 or less",
        ),
    ],
)
def test_failed_starts(exception, kind, hint):
    failure = status_of([start(), "Traceback (most recent call last):", exception])["failure"]
    assert failure["kind"] == kind
    assert hint in failure["hint"]


def test_what_the_engine_survives():
    lines = [
        line(
            "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."
        ),
        line("Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)"),
        line(
            "Decode batch [123], #running-req: 3, #full token: 9, full token usage: 0.50, gen throughput (token/s): 7.50, #queue-req: 1, "
        ),
        line("[http_server] Error: the input was"),
        "Fatal Python error: Aborted",
        access(400, "/generate"),
        line("Error in request: oops"),
        "Traceback (most recent call last):",
        "RuntimeError: CUDA out of memory",
        access(500),
    ]
    status = status_of([*SERVING, *lines])
    assert (status["phase"], status["errors"]) == (
        "ready",
        {"timeout": 1, "invalid_request": 1, "server_error": 1},
    )
    assert status["load"] == {
        "running": 3,
        "waiting": 1,
        "kv_usage": 0.5,
        "output_tokens_per_second": 7.5,
    }


def test_a_clean_stop_and_a_port_in_use():
    stop = [
        line("SIGTERM received. signum=None"),
        line("Subprocess x (pid=1) crashed with exit code -15"),
    ]
    assert status_of([*SERVING, *stop])["phase"] == "stopped"
    bind = "ERROR:    [Errno 98] error while attempting to bind on address ('127.0.0.1', 30000): address already in use"
    assert (
        status_of([start(), line("INFO:     Started server process [1]"), line(bind)])["failure"][
            "kind"
        ]
        == "config"
    )


def test_vllm_s_lines_in_its_log_do_not_flip_the_backend():
    lines = [
        "INFO 03-04 10:00:00 [__init__.py:239] Automatically detected platform cuda.",
        *SERVING,
    ]
    assert status_of(lines)["backend"] == "sglang"


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), "\ud83d", "NaN"])
def test_a_client_cannot_hide_its_request_with_what_python_writes_as_json(value):
    assert totals([json_finish(rid=value, temperature=value, completion_tokens="5")]) == (1, 5, {})


@pytest.mark.parametrize("before", ["Ignore import error when loading x", "Hm"])
def test_a_start_that_survives_a_traceback_keeps_its_capacity(before):
    traceback = [line(before), "Traceback (most recent call last):", "ImportError: no"]
    status = status_of([start(), *traceback, line(SUMMARY), READY])
    assert (status["phase"], status["capacity"]["kv_tokens"], status["errors"]) == (
        "ready",
        1000,
        {},
    )


def transfer_failed(number, rank=0):
    request = f"decode_req.req.rid='s3cr3t{number}' decode_req.req.bootstrap_room={number}"
    return line(f"Decode transfer failed for request rank={rank} {request} with exception s3cr3t")


ABORTED = {"type": "abort", "status_code": 500}


@pytest.mark.parametrize(
    "lines_of",
    [
        lambda n: [access(200), transfer_failed(n)],
        lambda n: [transfer_failed(n), access(200)],
        lambda n: [transfer_failed(n), access(500)],
        lambda n: [access(200), transfer_failed(n), transfer_failed(n, rank=1)],
        lambda n: [transfer_failed(n), json_finish(stream=True, reason=ABORTED)],
        lambda n: [transfer_failed(n), json_finish(reason=ABORTED), access(500)],
    ],
    ids=["a stream", "a late 200", "a 500", "two ranks", "a stream's record", "a record and a 500"],
)
@pytest.mark.parametrize("successes", [0, 3])
def test_a_failed_kv_transfer_is_one_failure_and_no_success(lines_of, successes):
    success = json_finish() if "request.finished" in "".join(lines_of(0)) else access(200)
    failures = [each for number in range(20) for each in lines_of(number)]
    status = status_of([*SERVING, *[success] * successes, *failures])
    assert status["phase"] == "ready"
    assert status["requests"]["finished"] == successes
    assert status["errors"] == {"server_error": 20}
    assert "s3cr3t" not in str(status)


@pytest.mark.parametrize(
    ("head", "flags"),
    [
        ([start(), READY], "Try --disable-cuda-graph."),
        (
            [line("server_args={'model_path': 'acme/chat'}"), READY],
            "Try --disable-decode-cuda-graph --disable-prefill-cuda-graph.",
        ),
        ([], "--disable-prefill-cuda-graph (before version 1.0: --disable-cuda-graph). "),
    ],
    ids=["0.5", "1.0", "unknown"],
)
def test_a_hint_names_the_flags_of_the_version_in_the_log(head, flags):
    watchdog = line("Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)")
    assert flags in status_of([*head, watchdog], "sglang")["failure"]["hint"]


def test_eager_mode_in_the_flags_of_version_1():
    status = status_of([line("server_args={'model_path': 'm', 'disable_decode_cuda_graph': True}")])
    assert "Remove --disable-decode-cuda-graph" in status["advice"][0]


def test_attention_groups_on_another_node_do_not_turn_successes_into_refusals():
    head = line("server_args={'dp_size': 1, 'attn_dp_size': 2, 'log_requests': False}")
    probe = [
        line(
            "Prefill batch, #new-seq: 1, #new-token: 1, #cached-token: 0, #running-req: 0, #queue-req: 0"
        ),
        line('INFO:     192.0.2.1:1 - "GET /health HTTP/1.1" 200 OK', second=50),
    ]
    status = status_of([head, READY, *[access(200)] * 4, *probe])
    assert status["requests"]["finished"] == 4
    assert status["errors"] == {}
