import pytest

from parsers.redact import MAX_LENGTH, redact


@pytest.mark.parametrize(
    "text",
    [
        "api_key='s3cr3t-value'",
        'api_key: Some("s3cr3t-value")',
        "{'hf_token': ['a', 's3cr3t-value']}",
        "Authorization: Bearer s3cr3t-value",
        "unrecognized arguments: --api-key s3cr3t-value",
        "https://user:s3cr3t-value@example.com/model",
        "https://example.com/m.gguf?X-Amz-Signature=s3cr3t-value",
        "cannot use hf_s3cr3tabcdefghijklmnopqrst here",
        "Value error, bad [type=value_error, input_value={'a': 's3cr3t-value'}]",
    ],
)
def test_secrets_are_masked(text):
    assert "s3cr3t" not in redact(text)


def test_an_ordinary_message_is_kept():
    message = "Not enough memory to handle 24500 prefill tokens."
    assert redact(message) == message


def test_control_characters_and_length():
    assert redact("a\x1b]0;title\x07b") == "a ]0;title b"
    assert len(redact("word " * 10_000)) == MAX_LENGTH
