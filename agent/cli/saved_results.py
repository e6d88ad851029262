"""Reads the JSON that `bench`, `calibrate` and `status` print, and writes result files."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from agent.errors import UsageError
from agent.tail.text import read_text

_Result = TypeVar("_Result")
_MAX_SIZE = 16 * 1024 * 1024


def read_document(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_text(path, _MAX_SIZE), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON object. Save the result with --json.") from error


def as_type(path: Path, document: object, kind: type[_Result]) -> _Result:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a valid result: {error}.") from error


def write_file(path: Path, text: str, *, keep: bool = False) -> None:
    try:
        with path.open("a" if keep else "w", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
