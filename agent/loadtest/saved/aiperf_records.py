"""aiperf's profile_export.jsonl, with a record for each request. A failed run leaves only this."""

from typing import Annotated

import msgspec

from agent.engines.fields import Json, count_in
from agent.loadtest.generator.statistics import distribution
from agent.render.units import rfc3339

_NANOSECOND = 1e-9
_Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Value(msgspec.Struct):
    value: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    unit: str | None = None


class _Metrics(msgspec.Struct, frozen=True):
    input_sequence_length: _Value | None = None
    output_sequence_length: _Value | None = None
    usage_prompt_cache_read_tokens: _Value | None = None
    request_latency: _Value | None = None
    time_to_first_token: _Value | None = None
    inter_token_latency: _Value | None = None


class _Metadata(msgspec.Struct):
    request_start_ns: _Nanoseconds
    request_end_ns: _Nanoseconds
    benchmark_phase: str | None = None


class _Record(msgspec.Struct):
    metadata: _Metadata
    metrics: _Metrics = _Metrics()
    error: object = None


def is_record(document: object) -> bool:
    return count_in(document, "metadata", "request_start_ns") is not None


def summary_of(documents: list[object]) -> Json:
    """Return the figures of the measured requests, with the names that aiperf's summary has."""
    records = msgspec.convert(documents, list[_Record])
    records = [record for record in records if record.metadata.benchmark_phase != "warmup"]
    good = [record for record in records if not record.error]
    summary: Json = {
        "request_count": {"avg": len(good)},
        "error_request_count": {"avg": len(records) - len(good)},
    }
    if not good:
        return summary
    for name in _Metrics.__struct_fields__:
        values = [value for record in good if (value := getattr(record.metrics, name))]
        if spread := distribution(each.value for each in values):
            figures = {"avg": spread.mean, "std": spread.stddev, "unit": values[0].unit}
            summary[name] = msgspec.structs.asdict(spread) | figures
    start = min(record.metadata.request_start_ns for record in good)
    end = max(record.metadata.request_end_ns for record in good)
    summary["start_time"] = rfc3339(start * _NANOSECOND)
    if end > start:
        rate = len(good) / ((end - start) * _NANOSECOND)
        reply = summary.get("output_sequence_length", {}).get("avg", 0)
        summary["request_throughput"] = {"avg": rate}
        summary["output_token_throughput"] = {"avg": rate * reply}
    return summary
