"""SGLang's requests. Up to four writers tell of each, in one file or in several."""

from collections.abc import Iterator
from typing import Any

import msgspec

from parsers.common.figures import plausible, time_per_output_token, whole
from parsers.common.tally import Tally
from parsers.engines.sglang.transfers import FailedTransfers
from parsers.events import (
    Accepted,
    Described,
    Embedded,
    Event,
    Finished,
    Refused,
    Rejected,
    Successes,
)
from parsers.formats.access import Access, kind_of_status
from parsers.formats.debug_text import find_fields, read_fields
from parsers.formats.errors import BrokenRecordError
from parsers.formats.json_text import JsonReader
from parsers.patterns import regex

COUNTS = ("finished", "prompt_tokens", "output_tokens")
_HEALTH_CHECK = "HEALTH_CHECK"
# Req Time Stats(rid=X, input len=5, output len=9, type=unified): queue_duration=0.52ms, forward_duration=80.10ms, ...
# ReqTimeStats(rid=X, input_len=5, cached_input_len=0, output_len=9, ...): queue_duration=...
# The client chooses the rid, so the fields are taken from the end.
_STATS = regex(
    r"input.len=(\d{1,12}), (?:cached_input_len=\d+, )?output.len=(\d{1,12}), [^()]{0,80}\): "
    r"(?:[^()]{0,300}?[ ,])?queue_duration=(\d{1,9}(?:\.\d{1,9})?)ms, forward_duration=(\d{1,9}(?:\.\d{1,9})?)ms[^()]{0,400}$"
)
_STATS_WITHIN = 900


class _Reason(msgspec.Struct):
    type: str | None = None
    status_code: Any = None


class _Meta(msgspec.Struct):
    id: Any = None
    finish_reason: _Reason | None = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    e2e_latency: Any = None
    queue_time: Any = None
    first_token_latency: Any = None
    prefill_finished_ts: Any = None
    request_received_ts: Any = None


class _Out(msgspec.Struct):
    meta_info: _Meta | None = None


class _Request(msgspec.Struct):
    stream: Any = None


class _Json(_Meta):
    """A record of the request log, or of the exporter, which has the meta_info at its top.

    The decoder skips the rest, which holds prompts and answers.
    """

    event: str | None = None
    rid: Any = None
    obj: _Request | None = None
    out: _Out | None = None
    request_parameters: msgspec.Raw = msgspec.Raw()


_read_json = JsonReader(_Json).read


def is_request_record(message: str) -> bool:
    return message.startswith(
        ("{", "Receive: ", "Receive OpenAI", "Finish: obj=", "Req Time Stats(", "ReqTimeStats(")
    )


def is_request_json(message: str) -> bool:
    try:
        record = _read_json(message)
    except BrokenRecordError:
        return False
    return bool(record.request_parameters) or (record.event or "").startswith("request.")


def _value(text: str, start: int, name: str) -> str:
    return text[find_fields(text, start, {name}).get(name, slice(0))]


class RequestCounter(msgspec.Struct, omit_defaults=True):
    """Once there are records, they count the successes: a stream's 200 only marks its start."""

    has_records: bool = False
    has_request_log: bool = False
    # The flags say that this start writes no records.
    plain: bool = False
    # Counted from access lines before their records were read.
    without_figures: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
    transfers: FailedTransfers = msgspec.field(default_factory=FailedTransfers)
    # Those that access lines have counted.
    successes: int = 0

    def start(self, *, plain: bool) -> None:
        self.plain = plain
        if plain:
            self.has_records = self.has_request_log = False

    def read_access(self, access: Access, *, serving: bool) -> Iterator[Event]:
        if access.sleep:
            yield access.sleep
        outcome = access.outcome(serving=serving)
        if isinstance(outcome, Rejected):
            if not self.tally.is_new(outcome.kind, "access"):
                return
            if outcome.kind != "server_error" or not self.transfers.confirm():
                yield outcome
            elif not (self.has_records or self.transfers.settle()):
                yield from self.read_successes(1)  # the one that was taken back was another's
        elif isinstance(outcome, Embedded):
            yield outcome
        elif outcome and not (self.has_records or self.transfers.settle()):
            self.without_figures += not self.plain
            self.successes += 1
            yield outcome

    def read_successes(self, count: int) -> Iterator[Event]:
        """As `read_access` would read so many successful generations."""
        if not self.has_records:
            self.without_figures += 0 if self.plain else count
            self.successes += count
            yield Successes(count)

    def read_failed_transfer(self, time: float | None) -> Iterator[Event]:
        self.transfers.add(time)
        if self.has_records:
            return
        if self.successes:
            self.successes -= 1
            yield Refused(1, kind=None)
        else:
            self.transfers.owed += 1

    def read_error(self) -> Iterator[Event]:
        """An exception in a request, which its 500 may tell of too."""
        if self.tally.is_new("server_error", "exception"):
            yield Rejected("server_error")

    def read_record(self, message: str) -> Iterator[Event]:
        if message.startswith("{"):
            record = _read_json(message) if not message.startswith("{'") else _Json()
            if record.request_parameters:
                yield from self._ended("exporter", record, streamed=False)
            elif record.event == "request.received":
                yield from self._received(str(record.rid))
            elif record.event == "request.finished":
                meta = (record.out and record.out.meta_info) or _Meta(id=record.rid)
                yield from self._ended("log", meta, streamed=bool(record.obj and record.obj.stream))
        elif message.startswith("Receive: obj="):
            rid = read_fields(message, message.find("(") + 1, {"rid"}).get("rid")
            yield from self._received(str(rid))
        elif message.startswith("Finish: obj="):
            yield from self._finish_text(message)
        elif message.startswith("Req") and not self.has_request_log:
            yield from self._time_stats(message)

    def _received(self, rid: str) -> Iterator[Event]:
        self.has_records = self.has_request_log = True
        yield Described(counts=COUNTS)
        if not rid.startswith(_HEALTH_CHECK):
            yield Accepted()

    def _finish_text(self, message: str) -> Iterator[Event]:
        # Finish: obj=GenerateReqInput(rid='a', stream=False), out={'text': '...', 'meta_info': {'id': 'a', ...}}
        asked = read_fields(message, message.find("(") + 1, {"rid", "stream"})
        out = find_fields(message, len("Finish: "), {"out"}).get("out")
        info = _value(message, out.start + 1, "meta_info") if out else ""
        if out and not info.endswith("}"):
            raise BrokenRecordError("a request's record is cut off")
        reason = _value(info, 1, "finish_reason")
        meta = _Meta(finish_reason=_Reason(), id=asked.get("rid"))
        for name, value in read_fields(info, 1, _Meta.__struct_fields__).items():
            if name != "finish_reason":
                setattr(meta, name, value)
        # 'status_code': <HTTPStatus.BAD_REQUEST: 400>
        code = _value(reason, 1, "status_code").rstrip(">")[-3:]
        kind = read_fields(reason, 1, {"type"}).get("type")
        meta.finish_reason = _Reason(str(kind), int(code) if code.isdecimal() else None)
        yield from self._ended("log", meta, streamed=asked.get("stream") is True)

    def _time_stats(self, message: str) -> Iterator[Event]:
        if stats := _STATS.search(message, max(0, len(message) - _STATS_WITHIN)):
            queue, forward = float(stats[3]) / 1000, float(stats[4]) / 1000
            meta = _Meta(
                id=message.partition("rid=")[2][:20],
                prompt_tokens=int(stats[1]),
                completion_tokens=int(stats[2]),
                e2e_latency=queue + forward,
                queue_time=queue,
            )
            yield from self._ended("stats", meta, streamed=False)

    def _ended(self, writer: str, meta: _Meta, *, streamed: bool) -> Iterator[Event]:
        if str(meta.id).startswith(_HEALTH_CHECK):
            return
        self.has_records = True
        self.has_request_log |= writer == "log"
        if not self.tally.is_new("ended", writer):
            return
        reason = meta.finish_reason or _Reason()
        if reason.type != "abort":
            # An embedding's record has no completion tokens, and its access line counts it.
            if meta.completion_tokens is not None or meta.prompt_tokens is None:
                yield self._finished(meta)
        elif (status := whole(reason.status_code)) is None or status < 400:
            yield Rejected("cancelled")
        elif streamed or self.tally.is_new(kind_of_status(status), "record"):
            is_counted = kind_of_status(status) == "server_error" and self.transfers.confirm()
            if not is_counted:
                yield Rejected(kind_of_status(status))

    def _finished(self, meta: _Meta) -> Finished:
        tokens, e2e = whole(meta.completion_tokens), plausible(meta.e2e_latency)
        ttft = plausible(meta.first_token_latency)
        prefilled, received = (
            plausible(meta.prefill_finished_ts),
            plausible(meta.request_received_ts),
        )
        if ttft is None and prefilled and received:
            ttft = plausible(prefilled - received)
        repeat = self.without_figures > 0
        self.without_figures -= repeat
        return Finished(
            prompt_tokens=whole(meta.prompt_tokens),
            output_tokens=tokens,
            e2e=e2e,
            queue=plausible(meta.queue_time),
            ttft=ttft,
            tpot=time_per_output_token(e2e, ttft, tokens),
            repeat=repeat,
        )
