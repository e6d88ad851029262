"""What may leave the machine."""

import functools
import re

MAX_LENGTH = 300
MASK = "[redacted]"

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Value error, ... [type=value_error, input_value=ArgsKwargs((), {'hf_token': '...
_PYDANTIC_INPUT = re.compile(r" ?\[type=\w+, input_value=.*")
_SECRET_NAME = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
_VALUE = r"""(?:\[[^\]]*\]?|Some\([^)]*\)?|"[^"]*"?|'[^']*'?|(?:Bearer |Basic )?[^\s,;]+)"""
_SECRETS = (
    # api_key='abc', "hf_token": ["abc"], Authorization: Bearer abc
    re.compile(rf"""({_SECRET_NAME}['"]? ?[=:] ?){_VALUE}""", re.IGNORECASE),
    # --api-key abc
    re.compile(rf"(--[\w-]{{0,30}}{_SECRET_NAME} +){_VALUE}", re.IGNORECASE),
    # Bearer abc
    re.compile(r"(\bBearer )[^\s'\"]+"),
    # https://user:password@host
    re.compile(r"(://)[^\s/]+(?=@)"),
    # https://host/model.gguf?X-Amz-Signature=abc
    re.compile(r"(://[^\s?]+\?)[^\s'\"]+"),
    # hf_abcdefghijklmnopqrstuvwxyz, sk-abcdefghijklmnop
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{16,}|(?:sk-|ghp_|nvapi-)[\w-]{12,})"),
)


def redact(text: str) -> str:
    """One short line without secrets or control characters.

    This cannot recognise a prompt: never pass it text that a request may have supplied.
    """
    # Cut generously first, which bounds the patterns' work, and exactly last.
    return _redacted(text[: 4 * MAX_LENGTH])


@functools.lru_cache(maxsize=64)  # a flood of errors repeats a few lines
def _redacted(text: str) -> str:
    text = _PYDANTIC_INPUT.sub("", _CONTROL.sub(" ", text)).strip()
    for secret in _SECRETS:
        text = secret.sub(rf"\g<1>{MASK}", text)
    return text if len(text) <= MAX_LENGTH else text[: MAX_LENGTH - 1] + "…"
