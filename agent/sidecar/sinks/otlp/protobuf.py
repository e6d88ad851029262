"""OTLP's binary form, made from its JSON form. The protobuf library is too large for us."""

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A field's wire type and its bytes, from its value.
_Encoder = Callable[[Any], tuple[int, bytes]]
_VARINT = 0
_FIXED_64 = 1
_SIZED = 2


def _varint(number: int) -> bytes:
    low = number & 0x7F
    return bytes([low]) if number == low else bytes([low | 0x80]) + _varint(number >> 7)


def _sized(data: bytes) -> tuple[int, bytes]:
    return _SIZED, _varint(len(data)) + data


def _text(value: str) -> tuple[int, bytes]:
    return _sized(value.encode())


def _integer(value: int | str) -> tuple[int, bytes]:
    return _VARINT, _varint(int(value))


def _fixed(value: int | str) -> tuple[int, bytes]:
    return _FIXED_64, struct.pack("<Q", int(value))


def _double(value: float) -> tuple[int, bytes]:
    return _FIXED_64, struct.pack("<d", value)


def _packed(code: str) -> _Encoder:
    return lambda values: _sized(struct.pack(f"<{len(values)}{code}", *values))


def _encode(document: Mapping[str, Any], fields: Mapping[str, tuple[int, _Encoder]]) -> bytes:
    parts: list[bytes] = []
    for name, value in document.items():
        number, encoder = fields[name]
        for each in value if name in _REPEATED else [value]:
            wire_type, data = encoder(each)
            parts += (_varint(number << 3 | wire_type), data)
    return b"".join(parts)


def _message(**fields: tuple[int, _Encoder]) -> _Encoder:
    """Return the encoder of a message, from each field's number and encoder."""
    return lambda document: _sized(_encode(document, fields))


_REPEATED = ("resourceMetrics", "scopeMetrics", "metrics", "dataPoints", "attributes")
_VALUE = _message(stringValue=(1, _text), intValue=(3, _integer))
_ATTRIBUTE = _message(key=(1, _text), value=(2, _VALUE))
_NUMBER_POINT = _message(
    startTimeUnixNano=(2, _fixed),
    timeUnixNano=(3, _fixed),
    asDouble=(4, _double),
    attributes=(7, _ATTRIBUTE),
)
_HISTOGRAM_POINT = _message(
    startTimeUnixNano=(2, _fixed),
    timeUnixNano=(3, _fixed),
    count=(4, _fixed),
    sum=(5, _double),
    bucketCounts=(6, _packed("Q")),
    explicitBounds=(7, _packed("d")),
    attributes=(9, _ATTRIBUTE),
)
_SUM = _message(
    dataPoints=(1, _NUMBER_POINT), aggregationTemporality=(2, _integer), isMonotonic=(3, _integer)
)
_METRIC = _message(
    name=(1, _text),
    description=(2, _text),
    unit=(3, _text),
    gauge=(5, _message(dataPoints=(1, _NUMBER_POINT))),
    sum=(7, _SUM),
    histogram=(9, _message(dataPoints=(1, _HISTOGRAM_POINT), aggregationTemporality=(2, _integer))),
)
_SCOPE = _message(name=(1, _text), version=(2, _text))
_RESOURCE_METRICS = _message(
    resource=(1, _message(attributes=(1, _ATTRIBUTE))),
    scopeMetrics=(2, _message(scope=(1, _SCOPE), metrics=(2, _METRIC))),
)


def encode_request(document: Mapping[str, Any]) -> bytes:
    return _encode(document, {"resourceMetrics": (1, _RESOURCE_METRICS)})


def rejected_points(reply: bytes) -> int | None:
    """Return the number in a reply's partial success, which is field 1 of its field 1."""
    numbers = _varints(reply[:32])
    outer, _, inner, count = (next(numbers, None) for _ in range(4))
    return count if (outer, inner) == (1 << 3 | _SIZED, 1 << 3 | _VARINT) else None


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
