import pytest

from tests.support.engines import serving
from tests.support.logs import golden_lines, status_of

SERVING = [
    "srv    load_model: loading model 'tiny.gguf'",
    "main: server is listening on http://127.0.0.1:8080 - starting the main loop",
]


REQUEST = [
    "slot launch_slot_: id  0 | task 5 | processing task",
    "slot print_timing: id  0 | task 5 | ",
    "prompt eval time =      10.00 ms /     2 tokens (    5.00 ms per token)",
    "       eval time =      40.00 ms /     5 tokens (    8.00 ms per token)",
    "      total time =      50.00 ms /     7 tokens",
    "slot      release: id  0 | task 5 | stop processing: n_tokens = 104, truncated = 0",
]


@pytest.mark.parametrize("place", range(len(REQUEST) + 1))
def test_a_task_that_is_cancelled_as_it_ends_is_counted_once(place):
    cancel = "srv          stop: cancel task, id_task = 5"
    requests = status_of([*SERVING, *REQUEST[:place], cancel, *REQUEST[place:]])["requests"]
    assert requests["arrivals"] == 1


@pytest.mark.parametrize("failing", [(5,), (6,), (5, 6)])
def test_a_request_for_two_choices_fails_once(failing):
    error = "srv    send_error: task id = {}, error: Context size has been exceeded."
    lines = [
        "slot launch_slot_: id  1 | task 6 | processing task, is_child = 1",
        "slot launch_slot_: id  0 | task 5 | processing task, is_child = 0",
        *map(error.format, failing),
        "srv          stop: cancel task, id_task = 6",
        "srv          stop: cancel task, id_task = 5",
    ]
    requests = status_of(SERVING + lines)["requests"]
    assert (requests["arrivals"], requests["failed"]) == (1, 1)


def test_the_inputs_that_are_cancelled_with_an_oversized_one_are_no_requests():
    lines = [
        "slot launch_slot_: id  0 | task 5 | processing task, is_child = 0",
        "slot launch_slot_: id  1 | task 6 | processing task, is_child = 0",
        "srv    send_error: task id = 5, error: input (502 tokens) is too large to process. "
        "increase the physical batch size",
        *(f"srv          stop: cancel task, id_task = {task}" for task in (5, 6, 7)),
    ]
    requests = status_of(SERVING + lines)["requests"]
    assert (requests["arrivals"], requests["failed"]) == (1, 1)


def test_the_prompt_s_cached_tokens_count():
    status = status_of(SERVING + REQUEST)
    assert (status["requests"]["prompt_tokens"], status["requests"]["output_tokens"]) == (100, 5)
    assert status["latency"]["tpot"]["sum"] == 0.01


def test_an_echoed_grammar_cannot_forge_a_crash():
    grammar = [
        "parse: error parsing grammar: expecting ::= at",
        "CUDA error: out of memory",
        "srv    operator(): operator(): cleaning up before exit...",
        "llama_grammar_init_impl: failed to parse grammar",
    ]
    assert status_of(SERVING + grammar)["phase"] == "ready"


def test_an_abort_while_serving_is_a_failure():
    failure = status_of([*SERVING, "CUDA error: out of memory"])["failure"]
    assert failure["kind"] == "oom"
    assert "--ctx-size" in failure["hint"]


def test_a_log_that_goes_on_as_another_engine_s():
    status = status_of(golden_lines("tgi/v3.3-json-healthy") + golden_lines("llamacpp/healthy"))
    assert (status["backend"], status["starts"]) == ("llamacpp", 2)
    assert status["requests"]["finished"] == 27 + 19


def test_a_task_that_a_shutdown_cancels_is_no_error():
    stop = "srv    operator(): operator(): cleaning up before exit..."
    cancel = "srv          stop: cancel task, id_task = 7904"
    assert status_of([*serving("llamacpp"), cancel])["errors"] == {"cancelled": 1}
    assert status_of([*serving("llamacpp"), stop, cancel])["errors"] == {}
