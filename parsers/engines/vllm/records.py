"""vLLM's line shapes, text and JSON, as one kind of record."""

from collections.abc import Callable
from typing import Any

import msgspec

from parsers.formats.json_text import JsonReader
from parsers.patterns import regex

# (EngineCore_DP0 pid=452) text; tags can stack, and the last is the writer's.
_TAGS = regex(r"(?:\(([^()]{1,100}) pid=(\d{1,10})[^()]{0,60}\) ?){1,4}")
# INFO 07-21 03:10:12 [core.py:69] text; 0.6 has no opening bracket.
_HEADER = regex(
    r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) (\d\d-\d\d \d\d:\d\d:\d\d)(?:[.,]\d{1,6})? "
    r"\[?([^\s\]]{1,200}:\d+)\] ?"
)
# A progress bar or VLLM_LOGGING_PREFIX can stand before the header.
_HEADER_WITHIN = 500
# INFO:     Application startup complete.
_UVICORN = regex(r"(INFO|WARNING|ERROR|CRITICAL): +")
# 2026-12-25 05:56:32,233   or   12-25 05:56:32
_JSON_TIME = regex(r"(\d\d-\d\d)[ T](\d\d:\d\d:\d\d)")
# The operator's logging config chooses the keys; these are the usual ones.
_MESSAGE_KEYS = ("message", "msg", "event", "text")
_LEVEL_KEYS = ("levelname", "level", "severity")
_TIME_KEYS = ("asctime", "timestamp", "time")
_TRACEBACK_KEYS = ("exc_info", "exception")
_PROCESS_KEYS = ("vllm_process_name", "processName")
_KEYS = (*_MESSAGE_KEYS, *_LEVEL_KEYS, *_TIME_KEYS, *_TRACEBACK_KEYS, *_PROCESS_KEYS, "process")
_read_fields: Callable[[str], Any] = JsonReader(
    msgspec.defstruct("_Fields", [(key, object, None) for key in _KEYS])
).read


class Record(msgspec.Struct, gc=False):
    message: str
    # None for a bare line, such as one of an uncaught traceback.
    level: str | None = None
    # "MM-DD HH:MM:SS", local and without a year.
    stamp: str | None = None
    # The file and line that logged it, in text logs.
    source: str | None = None
    process: str = ""
    pid: int | None = None
    # In JSON logs: the message's further lines and its traceback.
    further: str = ""

    @property
    def writer(self) -> str:
        """Names the process that wrote the line. It is empty if the line has no process id."""
        return "" if self.pid is None else f"{self.process}{self.pid}"


def read_record(line: str) -> Record:
    record = Record(line)
    if tags := _TAGS.match(line):
        record.process, record.pid = tags[1], int(tags[2])
        record.message = line = line[tags.end() :]
    if line.startswith(('{"', '{ "')):
        _read_json(line, record)
    elif uvicorn := _UVICORN.match(line):
        record.level, record.message = uvicorn[1], line[uvicorn.end() :]
    elif header := _HEADER.search(line, 0, _HEADER_WITHIN):
        record.level, record.stamp, record.source = header.groups()
        record.message = line[header.end() :]
        if header.start() and (tags := _TAGS.search(line, 0, header.start())):
            record.process, record.pid = tags[1], int(tags[2])
    return record


def _read_json(line: str, record: Record) -> None:
    fields = _read_fields(line)

    def text(*keys: str) -> str:
        return next((value for key in keys if isinstance(value := getattr(fields, key), str)), "")

    record.message, _, rest = text(*_MESSAGE_KEYS).lstrip("\n").partition("\n")
    traceback = text(*_TRACEBACK_KEYS)
    record.further = f"{rest}\n{traceback}".strip()
    record.level = text(*_LEVEL_KEYS).upper() or ("ERROR" if traceback else "INFO")
    record.process = text(*_PROCESS_KEYS)[:100] or record.process
    if isinstance(fields.process, int):
        record.pid = fields.process
    if stamp := _JSON_TIME.search(text(*_TIME_KEYS), 0, 40):
        record.stamp = f"{stamp[1]} {stamp[2]}"
