"""Decodes reports. Their load curves and histograms are most of them, and mostly stay JSON."""

from typing import TypeVar

import msgspec

from agent.schema.calibration import Calibration
from agent.schema.report import Report
from agent.schema.status import LiveStatus

_Shape = TypeVar("_Shape")


def _empty(json: bytes) -> msgspec.Raw:
    return msgspec.field(default_factory=lambda: msgspec.Raw(json))


class _Calibration(Calibration, kw_only=True):
    runs: msgspec.Raw = _empty(b"[]")  # type: ignore[assignment]


class _Status(LiveStatus):
    calibration: _Calibration | None = None


class LazyReport(Report):
    """Read the histograms and the calibration's runs with `part`."""

    status: _Status
    histograms: msgspec.Raw = _empty(b"{}")  # type: ignore[assignment]
    scraped_histograms: msgspec.Raw = _empty(b"{}")  # type: ignore[assignment]


class _RawStatus(msgspec.Struct):
    status: msgspec.Raw


class _RawStatuses(msgspec.Struct):
    reports: list[_RawStatus]


_decode_statuses = msgspec.json.Decoder(_RawStatuses).decode


def statuses_in(post: bytes) -> list[msgspec.Raw]:
    """Return each report's status as it was sent, which is quicker than encoding it again."""
    return [report.status for report in _decode_statuses(post).reports]


def part(value: object, name: str, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=shape)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
