"""Decodes only the wanted fields of a JSON record, so that a long prompt costs no memory."""

import re
from typing import Generic, TypeVar

import msgspec

from parsers.formats.errors import BrokenRecordError
from parsers.patterns import regex

_Shape = TypeVar("_Shape")
# Python's json module writes these, and a client can make it: they are not JSON.
_CONSTANTS = regex(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)
_SURROGATES = regex(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class JsonReader(Generic[_Shape]):
    def __init__(self, shape: type[_Shape]) -> None:
        self._decode = msgspec.json.Decoder(shape).decode

    def read(self, text: str) -> _Shape:
        try:
            try:
                return self._decode(text)
            except msgspec.DecodeError:
                return self._decode(_mended(text))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise BrokenRecordError("a record is not the JSON that it should be") from error


def _mended(text: str) -> str:
    if "NaN" in text or "Infinity" in text:
        text = _CONSTANTS.sub(lambda token: "null" if token[1] else token[0], text)
    return _SURROGATES.sub(r"\\ufffd", text)
