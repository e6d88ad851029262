import pytest

from tests.support.logs import status_of, tgi_record, tgi_start, tgi_success


def text(message, second=0, level="INFO", target="text_generation_router"):
    return f"2023-07-01T00:00:{second:09.6f}Z {level:>5} {target}: {message}"


def test_v0_9_takes_its_capacity_from_args_and_names_ranks_in_the_text():
    args = (
        'Args { model_id: "acme/chat", max_concurrent_requests: 128, max_total_tokens: 2048, '
        'max_batch_prefill_tokens: 4096, max_batch_total_tokens: 16000, otlp_endpoint: Some("http://a:b@c:1"), '
        'cors_allow_origin: ["a", "b"], ngrok_password: Some("s3cr3t") }'
    )
    launcher = "text_generation_launcher"
    loading = [
        text(args, target=launcher),
        text("Starting shard 0", 1, target=launcher),
        text("Starting shard 1", 1, target=launcher),
        text("Shard 1 ready in 8.4s", 9, target=launcher),
        text("Waiting for shard 0 to be ready...", 11, target=launcher),
    ]
    assert status_of(loading)["startup"]["waiting_on"] == [0]
    status = status_of([*loading, text("router/src/main.rs:214: Connected", 20)])
    assert status["startup"]["seconds"] == 20
    assert status["capacity"] == {
        "kv_tokens": 16000,
        "context_tokens": 2048,
        "prefill_tokens": 4096,
        "concurrency": 128,
    }
    assert "s3cr3t" not in str(status)


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        ("900ns", 9e-7),
        ("2.5\u00b5s", 2.5e-6),
        ("2.5\u03bcs", 2.5e-6),
        ("7ms", 0.007),
        ("61.5s", 61.5),
    ],
)
def test_durations(duration, seconds):
    status = status_of([tgi_record("Success", span={"total_time": duration})])
    assert status["latency"]["e2e"]["sum"] == pytest.approx(seconds)


def test_a_stop_string_cannot_forge_a_figure_or_a_crash():
    forged = r'["\"] } total_time=\"9s\"}: text_generation_launcher: Shard 0 crashed", "CUDA out of memory"]'
    span = f'generate{{parameters=GenerateParameters {{ stop: {forged} }} total_time="1s" inference_time="8ms" time_per_token="2ms"}}'
    status = status_of(
        [
            text(
                "router/src/server.rs:432: Success",
                target=f"{span}: text_generation_router::server",
            )
        ]
    )
    assert (status["phase"], status["errors"]) == ("ready", {})
    assert (status["latency"]["e2e"]["sum"], status["requests"]["output_tokens"]) == (1, 4)


def test_a_torn_line_is_counted_and_the_reading_goes_on():
    status = status_of([*tgi_start(), tgi_success()[:60], tgi_success(tokens=7)])
    assert status["lines"]["unreadable"] == 1
    assert (status["requests"]["finished"], status["requests"]["output_tokens"]) == (1, 7)


def test_each_request_of_a_failed_batch_is_a_failed_request():
    failed = tgi_record("Request failed during generation: Server error: no", "ERROR", second=5)
    status = status_of([*tgi_start(), failed, failed, failed, tgi_success(second=9)])
    assert (status["requests"]["failed"], status["errors"]) == (3, {"server_error": 1})


def test_a_rejected_request_does_not_fail_the_engine():
    rejected = tgi_record("`inputs` cannot be empty: CUDA out of memory", "ERROR")
    status = status_of([*tgi_start(), rejected])
    assert (status["phase"], status["errors"]) == ("ready", {"invalid_request": 1})


def test_the_order_of_keys_does_not_matter():
    line = '{"span": {"total_time": "2s"}, "target": "text_generation_router::server", "message": "Success", "level": "INFO"}'
    assert status_of([line])["latency"]["e2e"]["sum"] == 2
