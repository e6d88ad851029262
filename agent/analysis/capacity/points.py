"""Fits the performance model to the summaries of load tests, such as other tools write."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agent.analysis.capacity.prediction import batch_limit
from agent.analysis.capacity.regression import Measurement, belief_in, fit
from agent.schema.capacity import Mix, PerformanceModel

_NO_LIMITS = PerformanceModel()


class Point(NamedTuple):
    """One level of load."""

    mix: Mix
    # The clients of a closed loop, or the mean number of open requests.
    concurrency: float
    requests_per_second: float
    # The mean time to the first token and for each later one, and the median gap between tokens.
    ttft: float | None = None
    tpot: float | None = None
    itl: float | None = None
    requests: int | None = None
    is_open_loop: bool = False


def fit_points(
    points: Sequence[Point],
    limits: PerformanceModel = _NO_LIMITS,
    calibrated: PerformanceModel | None = None,
) -> PerformanceModel:
    measured = []
    for point in points:
        batch = batch_limit(limits, point.mix, min(point.concurrency, limits.slots or math.inf))
        seconds = batch / point.requests_per_second
        measured.append(Measurement(limits.terms(point.mix, batch), seconds, 0.03 * seconds))
    costs, uncertainty = fit(measured, belief_in(calibrated) if calibrated else [])
    largest = round(max(point.concurrency for point in points))
    return replace(limits, costs=costs, uncertainty=uncertainty, largest_batch=largest)
