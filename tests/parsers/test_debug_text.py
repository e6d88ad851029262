import pytest

from parsers.formats.debug_text import read_fields, read_scalar, read_span
from parsers.formats.errors import BrokenRecordError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Some(4096)", 4096),
        ("Some(\n        256,\n    )", 256),
        ("None", None),
        ("false", False),
        ("0.3", 0.3),
        ("Bitsandbytes", "Bitsandbytes"),
        (r'Some("a \"b\", c\u{e9}")', 'a "b", cé'),
        ("[1, 2]", None),
    ],
)
def test_scalars(text, value):
    assert read_scalar(text) == value


def test_a_stop_string_cannot_imitate_a_field():
    text = r'GenerateParameters { stop: ["\", max_new_tokens: Some(999), x: \"", "}"], max_new_tokens: Some(4) }'
    assert read_fields(text, text.index("{") + 1, {"max_new_tokens"}) == {"max_new_tokens": 4}


def test_a_nested_field_is_not_the_struct_s_own():
    text = 'P { grammar: Some(Json(Object {"a": String("}"), seed: 1})), top_k: Some(3) }, seed: 2'
    assert read_fields(text, 3, {"seed", "top_k"}) == {"top_k": 3}


def test_python_s_dicts_and_namespaces():
    assert read_fields("{'model': 'a, b', 'x': [1, 2], 'port': 80}", 1, {"model", "port"}) == {
        "model": "a, b",
        "port": 80,
    }
    assert read_fields("Namespace(host=None, port=8000)", 10, {"host", "port"}) == {"port": 8000}


def test_a_span_keeps_the_last_of_a_repeated_key_and_ignores_quoted_ones():
    text = r'{parameters=P { stop: ["} total_time=\"9s\""] } total_time="1s" total_time="2s"}: rest'
    fields, end = read_span(text, 1)
    assert fields["total_time"] == '"2s"'
    assert text[end:] == ": rest"


def test_deep_nesting_does_not_recurse():
    assert read_fields("a: " + "[" * 50_000 + "]" * 50_000 + ", b: 1", 0, {"b"}) == {"b": 1}


def test_a_span_that_is_cut_off_is_broken():
    with pytest.raises(BrokenRecordError):
        read_span('{parameters=P { stop: ["a', 1)
