"""A hint follows what the log shows: its frames, its settings and what the engine survived."""

import pytest

from agent import rulebook
from agent.reading.batch import Batch
from agent.rulebook import Rulebook
from parsers.faults.hints import filled
from parsers.formats.envelopes import Envelopes
from parsers.rules import PLACEHOLDER
from tests.support.engines import each_engine, loading, serving, traceback
from tests.support.logs import new_reader, status_of

LOOP = ("/env/vllm/core.py run_engine_core", "/env/vllm/core.py step")
SUCCESS = 'INFO:     192.0.2.5:4000 - "POST /v1/completions HTTP/1.1" 200 OK'
WAITING = (
    "INFO 05-28 14:04:10 [shm_broadcast.py:681] "
    "No available shared memory broadcast block found in 60 seconds."
)


def hint_for(*frames):
    lines = serving("vllm") + traceback("IndexError: list index out of range", *LOOP, *frames)
    return status_of(lines)["failure"]["hint"]


def test_a_hint_names_the_feature_that_the_traceback_passes_through():
    inner = ["/env/torch/module.py call"] * 5
    assert "--speculative" in hint_for("/env/vllm/spec_decode/worker.py propose", *inner)
    assert "--speculative" not in hint_for(*inner)
    assert "--speculative" not in hint_for("/env/vllm/spec_decode/worker.py <module>")


def test_a_part_that_every_request_uses_counts_only_where_the_error_was_raised():
    attention = "/env/vllm/attention/backends/xformers.py forward"
    assert "attention backend" in hint_for(attention)
    assert "attention backend" not in hint_for(attention, *["/env/torch/module.py call"] * 3)


@pytest.mark.parametrize(
    ("backend", "setting", "words"),
    [
        ("vllm", "enforce_eager=True", "--enforce-eager"),
        ("vllm", "dtype=torch.float16", "--dtype half"),
        ("vllm", "kv_cache_dtype=fp8_e4m3", "--kv-cache-dtype fp8"),
        ("vllm", "enable_prefix_caching=False", "Try --no-enable-prefix-caching"),
        ("vllm", "disable_custom_all_reduce=True", "--disable-custom-all-reduce"),
        ("vllm", "trust_remote_code=True", "--trust-remote-code"),
        ("vllm", "tensor_parallel_size=1", "Try a lower --tensor-parallel-size"),
        ("vllm", "kv_cache_dtype=auto", "--kv-cache-dtype auto"),
        ("sglang", "tp_size=1", "Try a lower --tp-size"),
        ("sglang", "disable_cuda_graph=True", "--disable-prefill-cuda-graph"),
        ("sglang", "attention_backend=triton", "such as triton"),
        ("sglang", "dtype=half", "--dtype half"),
        ("sglang", "kv_cache_dtype=fp8_e5m2", "--kv-cache-dtype fp8"),
        ("sglang", "disable_radix_cache=True", "Try --disable-radix-cache"),
        ("sglang", "disable_custom_all_reduce=True", "--disable-custom-all-reduce"),
        ("sglang", "trust_remote_code=True", "--trust-remote-code"),
    ],
)
def test_no_hint_recommends_what_is_set(backend, setting, words):
    rules = Rulebook()(backend)
    sources = (*rules.faults, *rules.fallbacks, *rules.parts)
    # A rule's groups have no value without a line.
    templates = [
        PLACEHOLDER.sub(lambda name: name[0] * (name[1] in rules.remedies), each.hint)
        for each in sources
    ]
    hints = [filled(template, None, str, rules) for template in templates]
    relevant = [hint for hint in hints if words in hint]
    assert relevant
    left = [rules.without_what_is_set([setting], hint) for hint in relevant]
    assert [hint for hint in left if words in hint or not hint.endswith(".")] == []


@pytest.mark.parametrize("is_eager", [True, False])
def test_the_settings_in_the_log_reach_the_hint(is_eager):
    arguments = f"INFO 04-14 09:10:02 [args.py:3] non-default args: {{'enforce_eager': {is_eager}}}"
    error = "RuntimeError: CUDA error: operation not permitted when stream is capturing"
    hint = status_of([arguments, *traceback(error, *LOOP)])["failure"]["hint"]
    assert ("--enforce-eager" in hint) != is_eager


def test_a_hint_points_to_the_message_s_option_only_if_it_names_one():
    def hint(message):
        error = traceback(f"ValueError: {message}", "/env/vllm/arg_utils.py check")
        return status_of(loading("vllm") + error)["failure"]["hint"]

    assert "that the message names" in hint("block_size is odd")
    assert "that the message names" not in hint("too many values")


def test_a_device_error_that_the_engine_survives_leaves_a_trace():
    error = traceback("torch.OutOfMemoryError: CUDA out of memory.", "/env/vllm/encoder.py step")
    logged = [f"ERROR 04-14 09:10:02 [encoder.py:9] {line}" for line in error]
    status = status_of([*serving("vllm"), *logged, SUCCESS])
    assert (status["phase"], status["errors"]) == ("ready", {})
    assert any("CUDA out of memory" in text for text in status["advice"])


def test_a_lost_device_fails_a_server_that_lives_on():
    lost = "srv  update_slots: decode() failed: vk::Queue::submit: ErrorDeviceLost"
    status = status_of([*serving("llamacpp"), lost])
    assert (status["phase"], status["failure"]["kind"]) == ("failed", "cuda")


def test_a_lost_device_is_a_failure_even_if_its_exception_is_caught():
    error = traceback("RuntimeError: CUDA error: unspecified launch failure", "/env/app/a.py run")
    lines = [*serving("vllm"), "Task exception was never retrieved", *error]
    assert status_of(lines)["failure"]["kind"] == "cuda"
    assert status_of([*lines, SUCCESS])["phase"] == "ready"


def test_the_rules_for_ggml_apply_to_an_unknown_program_once_it_shows_that_it_uses_ggml():
    crash = ["loader: unknown model architecture: 'heron'", "Aborted (core dumped)"]
    assert status_of(crash)["failure"]["rule"] == "ending.aborted"
    with_ggml = status_of(["ggml_cuda_init: found 1 CUDA devices:", *crash])
    assert with_ggml["failure"]["rule"] == "ggml.unknown-architecture"


def test_an_excerpt_that_ends_in_a_failed_step_is_a_failure_until_a_request_succeeds():
    lines = traceback("KeyError: 3", "/env/vllm/engine/llm_engine.py step")[1:]
    assert (status_of(lines)["backend"], status_of(lines)["phase"]) == ("vllm", "failed")
    assert status_of([*lines, SUCCESS])["phase"] == "ready"


def test_a_worker_s_own_traceback_beats_its_error_raised_again():
    error = "IndexError: list index out of range"
    core = traceback(error, *LOOP, "/env/vllm/executor.py collective_rpc")
    worker = traceback(error, "/env/vllm/lora/layers.py apply")
    lines = [*serving("vllm"), *core, *(f"(Worker_TP1 pid=9) {line}" for line in worker)]
    assert "LoRA" in status_of(lines)["failure"]["hint"]


def test_a_wait_for_the_workers_is_named_until_the_start_ends():
    def is_named(lines):
        return any("waited a minute" in text for text in status_of(lines)["advice"])

    head = loading("vllm")
    assert is_named([*head, WAITING])
    assert not is_named([*head, WAITING, *serving("vllm")[len(head) :]])


def test_only_the_core_s_wait_is_a_hang_and_it_counts_once():
    def errors(process):
        return status_of(serving("vllm") + [f"({process} pid=70) {WAITING}"] * 3)["errors"]

    assert (errors("EngineCore_DP0"), errors("Worker_TP1")) == ({"timeout": 1}, {})


@pytest.mark.parametrize("host", ["gpu-1 ", ""], ids=["with a host", "--no-hostname"])
@pytest.mark.parametrize(
    "stamp",
    [
        "Dec 25 07:15:00",
        "Dec 25 07:15:00.104729",
        "2026-12-25T07:15:00+00:00",
        "Fri 2026-12-25 07:15:00 UTC",
        "1798182900.104729",
        "[  812.104729]",
        "[  812.104729 <    0.000031 >]",
    ],
)
def test_each_short_format_of_journalctl_is_read(stamp, host):
    assert Envelopes().unwrap(f"{stamp} {host}vllm[812]:   text") == "  text"


def failure_of(*lines, head=None):
    return status_of([*(loading("vllm") if head is None else head), *lines])["failure"]


def arguments(text):
    return [f"INFO 04-14 09:10:02 [args.py:3] non-default args: {{{text}}}"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("'speculative_config': {'model': 'a'}", "This start uses --speculative-config"),
        ("'enable_lora': True, 'kv_cache_dtype': 'fp8'", "--enable-lora and --kv-cache-dtype, so"),
    ],
)
def test_where_the_frames_show_nothing_the_hint_names_the_optional_features(flags, words):
    error = traceback("IndexError: list index out of range", *LOOP)
    assert words in failure_of(*error, head=arguments(flags))["hint"]
    assert (
        "This start uses" not in failure_of(*error, head=arguments("'enable_lora': False"))["hint"]
    )


def test_the_place_is_the_last_frame_before_pytorch_s_own_machinery():
    frames = ("/env/vllm/layers/norm.py scale", "/env/torch/_ops.py __call__")
    failure = failure_of(*traceback("RuntimeError: odd", *LOOP, *frames))
    assert failure["message"].endswith("norm.py:57 in scale)")
    assert "scale (layers/norm.py:57)" in failure["hint"]


def test_a_library_is_named_even_in_an_environment_that_is_named_after_the_engine():
    frame = "/envs/vllm/lib/site-packages/heron/api.py setup"
    hint = failure_of(*traceback("KeyError: 'a'", LOOP[0], frame), head=arguments(""))["hint"]
    assert "Install the version of heron" in hint


@pytest.mark.parametrize(("source", "is_quoted"), [("raise ValueError(", True), ("view()", False)])
def test_the_hint_repeats_what_a_check_s_own_message_says_to_do(source, is_quoted):
    error = f"ValueError: {'The cache is odd. ' * 20}Please set block_size to 16."
    hint = failure_of(*traceback(error, *LOOP, source=source))["hint"]
    assert hint.startswith('The message says: "Please set block_size to 16".') == is_quoted


def test_pydantic_s_reason_chooses_the_hint():
    def hint(reason):
        error = f"ValidationError: 1 validation error for Config\n  Value error, {reason}"
        note = " [type=value_error, input_value=ArgsKwargs((), {}), input_type=ArgsKwargs]"
        return failure_of(*traceback(error + note, "/env/vllm/arg_utils.py check"))["hint"]

    assert "that the message names" in hint("block_size is odd")
    assert "names no flag" in hint("too many values")


def test_an_import_error_that_was_logged_beats_the_error_that_only_refers_to_it():
    cause = traceback("ModuleNotFoundError: No module named 'heron'", "/env/vllm/registry.py run")
    referral = traceback(
        "ValidationError: 1 validation error for ModelConfig\n"
        "  Value error, Model architectures ['Heron'] failed to be inspected.",
        "/env/vllm/main.py <module>",
    )
    logged = [f"ERROR 04-14 09:10:02 [registry.py:9] {line}" for line in cause]
    assert "No module named 'heron'" in failure_of(*logged, *referral)["message"]


@pytest.mark.parametrize(
    ("error", "is_cause"),
    [
        ("NameError: name 'plan' is not defined", True),
        ("RuntimeError: PassManager::run failed", True),
        ("RuntimeError: lost the worker", False),
        ("RuntimeError: NCCL error: remote process exited", False),
    ],
)
def test_only_an_error_that_no_death_can_cause_beats_an_earlier_kill(error, is_cause):
    failure = failure_of("Killed", *traceback(error, *LOOP), head=serving("vllm"))
    assert failure["message"].startswith("Killed") != is_cause


def test_a_traceback_is_read_behind_any_logger_s_prefix():
    error = traceback("RuntimeError: No CUDA GPUs are available", "/env/vllm/main.py <module>")
    lines = [f"<10:00:0{number}> [main] >>> {line}" for number, line in enumerate(error)]
    assert status_of(lines)["failure"]["rule"] == "cuda.no-device"


def test_a_crash_after_a_progress_bar_is_read_and_its_innermost_frame_gives_a_hint():
    failure = failure_of(
        " 13%|██   | 3/23 [00:11<00:55,  2.79s/it]Fatal Python error: Segmentation fault",
        "Current thread 0x00007f (most recent call first):",
        '  File "/env/aiter/ops/gemm.py", line 40 in gemm',
    )
    assert "Segmentation fault" in failure["message"]
    assert "VLLM_ROCM_USE_AITER=0" in failure["hint"]


@each_engine
def test_a_healthy_engine_reads_none_of_the_rules_for_exceptions(backend, monkeypatch):
    read = []
    monkeypatch.setattr(rulebook, "_exception_table", lambda *names: read.append(names))
    reader = new_reader()
    refused = traceback("ValueError: too long", "/env/app/serving_chat.py create")
    reader.feed(Batch([*serving(backend), *refused]))
    assert reader.remedies["upgrade"]
    assert read == []


def test_a_warm_up_that_finds_no_server_is_not_the_cause():
    refused = "ConnectionRefusedError: [Errno 111] Connection refused"
    warm_up = traceback(refused, "/env/threading.py run", "/env/sglang/server.py _wait_and_warmup")
    server = traceback("KeyError: 'INFO'", "/env/sglang/launch_server.py <module>")
    lines = ["Initialization failed. warmup error:", *warm_up, *server]
    assert failure_of(*lines, head=loading("sglang"))["message"].startswith("KeyError")


def test_a_benchmark_that_starts_the_engine_itself_can_fail_that_start():
    frames = ("/app/benchmark.py <module>", "/env/vllm/llm_engine.py from_engine_args")
    assert failure_of(*traceback("TypeError: not a string", *frames)) is not None
