"""The load that a model sustains for a mix of lengths, with a range."""

import bisect
import itertools
import math
from typing import NamedTuple

import msgspec

from agent.schema.capacity import (
    LimitedBy,
    Mix,
    PerformanceModel,
    Slo,
    decode_steps,
    decode_terms,
    prefill_steps,
    prefill_terms,
    service_terms,
)

# For an engine whose slots are unknown: vLLM's default, and how far to trust what was not seen.
_USUAL_SLOTS = 256
_BEYOND_SEEN = 4
_MAX_BATCH = 4096
# A range whose ends are further apart than this factor gives only a bound.
_MAX_RANGE = 4.0
# A limit on the batch is the bottleneck if the steps' fixed cost is more than this of the time.
_STEP_SHARE = 0.3
# The queueing formulas add this relative error.
_QUEUEING_ERROR = 0.15
# Requests of similar lengths wait less than those of exponential lengths.
_WAIT_FACTOR = 0.75
# The share of requests that the formulas let miss a limit. They understate the tail, so this is
# less than the 5% that a p95 allows: at 0.05, up to 12% of a simulated engine's requests missed.
_TAIL = 0.015
_NO_LIMITS = Slo()
_LIMIT_NAMES: tuple[LimitedBy, ...] = ("ttft", "tpot", "e2e")


class Prediction(NamedTuple):
    """In requests per second. It is 0 if even a single request misses a latency limit."""

    requests_per_second: float
    low: float
    high: float
    limited_by: LimitedBy
    # If not, the data say too little about this mix, and only `low` should be used.
    is_reliable: bool


def predict(model: PerformanceModel, mix: Mix, slo: Slo = _NO_LIMITS) -> Prediction | None:
    """None if the figures make no sense, which a model from a report or a file may not."""
    if not _is_sane(model, mix):
        return None
    least, batch, most = (batch_limit(model, mix, slots) for slots in _slots(model))
    # Each case is a batch limit, and a factor on every time.
    cases = (
        (batch, 1.0),
        (least, 1 + _relative_error(model, mix, least)),
        (most, math.exp(-min(5.0, _relative_error(model, mix, most)))),
    )
    rate, low, high = (size / (factor * model.service_time(mix, size)) for size, factor in cases)
    is_reliable, limited_by = high <= _MAX_RANGE * low, _bottleneck(model, mix, batch)
    if any(slo):
        (rate, missed), (low, _), (high, _) = (
            _Queue(model, mix, *case).highest_rate(slo) for case in cases
        )
        low, high = low / (1 + _QUEUEING_ERROR), high * (1 + 2 * _QUEUEING_ERROR)
        limited_by = missed or limited_by
    rate, low, high = (float(f"{each:.4g}") for each in (rate, min(low, rate), max(high, rate)))
    return Prediction(rate, low, high, limited_by, is_reliable)


def saturated_rate(model: PerformanceModel, mix: Mix) -> float | None:
    """What `predict` gives without latency limits, for a fraction of the cost and with no range."""
    if not _is_sane(model, mix):
        return None
    batch = batch_limit(model, mix, _slots(model)[1])
    return batch / model.service_time(mix, batch)


def batch_limit(model: PerformanceModel, mix: Mix, slots: float) -> float:
    held = mix.input_tokens + mix.output_tokens / 2
    # On average, half a request's worth of the cache is too little to admit another.
    fitting = model.kv_tokens / held - 0.5 if model.kv_tokens else math.inf
    return max(1.0, min(slots, fitting, _MAX_BATCH))


def _slots(model: PerformanceModel) -> tuple[int, int, int]:
    """The least, the likely and the greatest number."""
    if model.slots:
        return model.slots, model.slots, model.slots
    seen = max(1, model.largest_batch)
    return seen, max(seen, min(_BEYOND_SEEN * seen, _USUAL_SLOTS)), max(seen, _USUAL_SLOTS)


def _is_sane(model: PerformanceModel, mix: Mix) -> bool:
    costs = msgspec.structs.astuple(model.costs)
    sizes = (model.slots, model.kv_tokens, model.batch_tokens, model.largest_batch)
    figures = (*costs, *msgspec.structs.astuple(mix), model.model_error, *filter(None, sizes))
    return (
        all(0 <= each < 1e12 for each in figures)
        and len(model.uncertainty) <= len(costs)
        and all(abs(each) < 1e12 for row in model.uncertainty for each in row)
        and mix.input_tokens >= 1
        and model.service_time(mix, 1) > 1e-9
    )


def _relative_error(model: PerformanceModel, mix: Mix, batch: float) -> float:
    terms = service_terms(mix, batch, model.batch_tokens)
    return math.hypot(2 * model.deviation(terms) / model.seconds(terms), model.model_error)


def _bottleneck(model: PerformanceModel, mix: Mix, batch: float) -> LimitedBy:
    prefill = model.seconds(prefill_terms(mix, batch))
    decode = model.seconds(decode_terms(mix, batch * decode_steps(mix)))
    if prefill + decode < (1 - _STEP_SHARE) * model.service_time(mix, batch):
        is_cache = batch_limit(model, mix, math.inf) <= batch
        return "kv_tokens" if is_cache else "engine_concurrency"
    return "prefill" if prefill > decode else "decode"


class _Queue:
    """A birth-death queue: requests arrive at random, and end faster the more of them run."""

    def __init__(self, model: PerformanceModel, mix: Mix, batch: float, factor: float) -> None:
        self._mix = mix
        self._slots = round(batch)
        sizes = range(1, self._slots + 1)
        self._times = [factor * model.service_time(mix, size) for size in sizes]
        self._saturation = batch / (factor * model.service_time(mix, batch))
        self._prefill = factor * model.seconds(prefill_terms(mix))
        self._token = factor * model.seconds(decode_terms(mix, 1))
        self._step = factor * model.costs.step
        self._delay = factor * model.costs.delay
        self._prefill_steps = prefill_steps(mix, model.batch_tokens)

    def highest_rate(self, slo: Slo) -> tuple[float, LimitedBy | None]:
        """The highest rate within the limits, and the limit that more would miss."""
        low, high, missed = 0.0, self._saturation, None
        for _ in range(12):
            rate = (low + high) / 2
            if (p95 := self.p95(rate)) is None:
                high = rate
            elif over := [
                name
                for name, value, limit in zip(_LIMIT_NAMES, p95, slo, strict=True)
                if value and limit and value > limit
            ]:
                high, missed = rate, over[0]
            else:
                low = rate
        return low, missed

    def p95(self, rate: float) -> Slo | None:
        if rate >= self._saturation:
            return None
        others = self._others_p95(rate)
        batch = min(others + 1, self._slots)
        for_a_slot = _WAIT_FACTOR * (others + 1 - batch) / self._saturation
        step = self._step + self._token * (batch - 1)
        # Prompts are computed in turn, which is a queue with fixed service times.
        turn = self._prefill + self._prefill_steps * step
        busy = min(0.99, rate * turn) if self._slots > 1 else 0.0
        for_a_turn = turn * math.log(max(1.0, busy / _TAIL)) / (2 * (1 - busy))
        own = self._delay + self._prefill + max(1.0, self._prefill_steps) * step
        # Its first token comes at the end of a step, which the next prompt may share.
        sharing = busy * self._prefill / max(1.0, self._prefill_steps)
        waited = math.hypot(for_a_slot, for_a_turn + sharing) + (step if batch > 1 else 0.0)
        decoding = max(0.0, self._times[batch - 1] - own)
        tokens = decode_steps(self._mix)
        e2e = for_a_slot + own + decoding
        return Slo(waited + own, decoding / tokens if tokens >= 1 else None, max(e2e, waited + own))

    def _others_p95(self, rate: float) -> int:
        """How many requests an arrival finds, running or waiting."""
        ratios = (max(rate, 1e-12) * time / size for size, time in enumerate(self._times, 1))
        logs = list(itertools.accumulate(map(math.log, ratios), initial=0.0))
        top, load = max(logs), rate / self._saturation
        below = list(itertools.accumulate(math.exp(each - top) for each in logs[:-1]))
        full = math.exp(logs[-1] - top) / (1 - load)
        total = below[-1] + full
        if full <= _TAIL * total:
            return bisect.bisect_left(below, (1 - _TAIL) * total)
        return self._slots + int(math.log(_TAIL * total / full) / math.log(load))
