"""Recognises a saved result by its content, and reads it. No error quotes a prompt or a key."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from agent.engines.fields import Json
from agent.errors import UsageError
from agent.loadtest.saved import aiperf, aiperf_records, guidellm, own, serving
from agent.loadtest.saved.result import SavedResult, joined
from agent.loadtest.workloads.table import find_header
from agent.tail.text import read_text

# guidellm saves every prompt and reply.
_MAX_SIZE = 2**30
_JSON_START = re.compile(r"\s*(?:\{|\[\s*[{\]])")
_BLANK = re.compile(r"\s*")
_WANTED = (
    "Give what bench, calibrate or status printed with --json, or a result of vllm bench serve, "
    "SGLang's bench_serving, guidellm or aiperf, as that tool saved it."
)


def read_result(path: Path) -> SavedResult:
    text = read_text(path, _MAX_SIZE)
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    try:
        parts = [part for document in _documents(path, text) for part in _read(path, document)]
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a valid result: {error}.") from error
    if not parts:
        raise UsageError(f"{path} has no runs.")
    for part in parts:
        part.file = str(path)
    if len(parts) > 1 and any(part.tool in own.TOOLS for part in parts):
        raise UsageError(f"{path} holds several results. Save each in a file of its own.")
    return joined(parts)


def _documents(path: Path, text: str) -> Sequence[object]:
    if _JSON_START.match(text):
        documents = list(_json_documents(path, text))
        are_records = documents and aiperf_records.is_record(documents[0])
        return [aiperf_records.summary_of(documents)] if are_records else documents
    if summaries := list(serving.printed_summaries(text)):
        return summaries
    lines = io.StringIO(text)
    header = find_header(lines, [*aiperf.CSV_KEYS, guidellm.CSV_KEYS])
    if header is None:
        raise UsageError(f"{path} is not a JSON object, or a table of results. {_WANTED}")
    tool = guidellm if set(header.keys) >= guidellm.CSV_KEYS else aiperf
    return [tool.from_csv(path, lines, header)]


def _json_documents(path: Path, text: str) -> Iterator[object]:
    """Yield each of the documents that follow one another, or each member of a list."""
    # Only this decoder takes the bare NaN and Infinity that the tools write.
    decoder = json.JSONDecoder()
    position = _after_blanks(text, 0)
    while position < len(text):
        try:
            document, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {error.lineno}: This is not valid JSON ({error.msg}). "
                "The file may have been cut off or edited."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} has a value that is too long or too deep.") from error
        yield from document if isinstance(document, list) else [document]
        position = _after_blanks(text, end)


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANK.match(text, position)
    return blanks.end() if blanks else position


def _read(path: Path, document: object) -> list[SavedResult]:
    fields: Json = document if isinstance(document, dict) else {}
    if serving.is_result(fields):
        return [serving.read(fields)]
    if guidellm.is_result(fields):
        return list(guidellm.read(fields))
    if aiperf.is_result(fields):
        return [aiperf.read(fields)]
    if result := own.read(fields):
        return [result]
    raise UsageError(f"{path} is not a known kind of result. {_WANTED}")
