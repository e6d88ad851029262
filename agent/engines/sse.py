"""Server-sent events: bytes in, JSON objects out."""

import orjson

from agent.engines.dialect import Json

_LONGEST_EVENT = 4 * 1024 * 1024


class EventDecoder:
    """Engines put each event on one line. Raises ValueError for a stream that is no such thing."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[Json]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_EVENT:
            raise ValueError("an event is too long")
        events = []
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"error":  # older llama.cpp
                events.append({"error": True})
            elif field == b"data" and value.strip() not in (b"", b"[DONE]"):
                event = orjson.loads(value)
                if not isinstance(event, dict):
                    raise ValueError("an event is not an object")
                events.append(event)
        return events
