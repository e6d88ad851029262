"""Turns a record of llama-server's --log-jsonl into the lines that its text log would have."""

from collections.abc import Sequence

import msgspec

from parsers.formats.json_text import JsonReader

# {"type":"log","time":1001,"level":"info","msg":"srv  load_model: loading model 'a.gguf'\n"}
JSON_OPENING = '{"type":"log",'
_LETTERS = {"info": "I", "warn": "W", "warning": "W", "error": "E"}


class _Record(msgspec.Struct):
    # Microseconds since the server started.
    time: int = 0
    level: str = ""
    msg: str = ""


_read_record = JsonReader(_Record).read


def plain_lines(line: str) -> Sequence[str]:
    if not line.startswith(JSON_OPENING):
        return (line,)
    record = _read_record(line)
    if record.level == "debug":  # holds prompts and answers
        return ()
    first, *rest = record.msg.removesuffix("\n").split("\n")
    if letter := _LETTERS.get(record.level):
        seconds, microseconds = divmod(record.time, 1_000_000)
        clock = (
            f"{seconds // 60}.{seconds % 60:02}.{microseconds // 1000:03}.{microseconds % 1000:03}"
        )
        first = f"{clock} {letter} {first}"
    return (first, *rest)
