"""Reads fields of an engine's JSON, which may lack them or have another shape."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]


def count_in(document: object, *keys: str) -> int | None:
    value = _walk(document, keys)
    if isinstance(value, str) and value.isdecimal():  # protobuf's JSON quotes 64-bit numbers
        value = int(value[:18])
    return value if type(value) is int and 0 <= value < 2**62 else None


def text_in(document: object, *keys: str) -> str | None:
    value = _walk(document, keys)
    return value if isinstance(value, str) and value else None


def list_in(document: object, *keys: str) -> list[Any]:
    value = _walk(document, keys)
    return value if isinstance(value, list) else []


def figures_in(document: object, table: Mapping[str, tuple[str, float]]) -> dict[str, float]:
    """`table` gives, for each of our names, the engine's key and the factor to our unit."""
    if not isinstance(document, dict):
        return {}
    return {
        name: value * factor
        for name, (key, factor) in table.items()
        if isinstance(value := document.get(key), int | float) and value >= 0
    }


def _walk(document: object, keys: tuple[str, ...]) -> object:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document
