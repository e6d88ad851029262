"""A reader for values as programs print them: Rust's Debug text and Python's reprs.

Clients' stop strings and grammars sit inside this text and can imitate any field, so it is
read token by token: a quoted string is one token, and only the outermost level has fields.
Nesting is counted, not recursed into, and every pattern runs in linear time.
"""

import re
from collections.abc import Collection, Iterator

from parsers.events import Setting
from parsers.formats.errors import BrokenRecordError
from parsers.patterns import regex

# A string that is cut off runs to the end of the text.
_STRING = r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?"""
_NESTING = rf"(?P<string>{_STRING})|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
_COMMAS = regex(rf"{_NESTING}|(?P<separator>,)", re.DOTALL)
_SPAN_KEYS = regex(rf"{_NESTING}|(?P<separator>(?<=[ {{])[\w.]++=)", re.DOTALL)
# max_total_tokens: Some(256)   or   'max_model_len': 8192   or   port=8000
_FIELD_NAME = regex(r"\s*+'?(\w++)'?[:=] ?")
_ESCAPE = regex(r"\\(?:u\{([0-9a-f]{1,6})\}|(.))", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "0": "\0"}
_INTEGER = regex(r"-?\d{1,18}")
_DECIMAL = regex(r"-?\d{1,18}(?:\.\d{1,30})?(?:e[-+]?\d{1,2})?")
_NAME = regex(r"[A-Za-z_][\w.]{0,60}")
_CONSTANTS = {"None": None, "true": True, "True": True, "false": False, "False": False}


def _outermost(tokens: re.Pattern[str], text: str, start: int) -> Iterator[re.Match[str]]:
    """The separators of the level that `start` is in, then the bracket that closes it."""
    depth = 0
    for token in tokens.finditer(text, start):
        role = token.lastgroup
        if role == "open":
            depth += 1
        elif role == "close":
            if depth == 0:
                yield token
                return
            depth -= 1
        elif role == "separator" and depth == 0:
            yield token


def _items(text: str, start: int) -> Iterator[slice]:
    for token in _outermost(_COMMAS, text, start):
        yield slice(start, token.start())
        if token.lastgroup == "close":
            return
        start = token.end()
    yield slice(start, len(text))


def find_fields(text: str, start: int, wanted: Collection[str]) -> dict[str, slice]:
    """Where the wanted values are, in the struct whose body begins at `start`."""
    names = ((_FIELD_NAME.match(text, item.start, item.stop), item) for item in _items(text, start))
    return {
        name[1]: slice(name.end(), item.stop) for name, item in names if name and name[1] in wanted
    }


def read_fields(text: str, start: int, wanted: Collection[str]) -> dict[str, Setting]:
    """The wanted scalars of the struct whose body begins at `start`. Unset ones are left out."""
    values = {name: read_scalar(text[at]) for name, at in find_fields(text, start, wanted).items()}
    return {name: value for name, value in values.items() if value is not None}


def read_span(text: str, start: int) -> tuple[dict[str, str], int]:
    """The unread values of a tracing span, `{key=value key=value}`, and where the span ends.

    `start` is just after the brace. A key that repeats keeps its last value.
    """
    fields: dict[str, str] = {}
    key: str | None = None
    for token in _outermost(_SPAN_KEYS, text, start):
        if key is not None:
            fields[key] = text[start : token.start()].rstrip()
        if token.lastgroup == "close":
            return fields, token.end()
        key, start = token[0][:-1], token.end()
    raise BrokenRecordError("a span is not closed")


def read_scalar(text: str) -> Setting | None:
    """A number, boolean, string or enum name, also inside `Some(...)`; otherwise None."""
    text = text.strip()
    if text.startswith("Some("):
        text = text[next(_items(text, len("Some(")))].strip()
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return _ESCAPE.sub(_unescape, text[1:-1])
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return text if _NAME.fullmatch(text) else None


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[2])
