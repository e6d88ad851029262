"""What `plan` takes from the control server: a model's traffic, and a worker's performance."""

import math
import time
from typing import TypeVar
from urllib.parse import quote

import msgspec

from agent.cli.control_client import fetch
from agent.control.fleet.demand import MINUTE, DemandPoint
from agent.errors import CommandError, UsageError
from agent.loadtest.saved import own
from agent.loadtest.saved.figures import mix_of, name_of
from agent.loadtest.saved.result import SavedResult
from agent.loadtest.sizing.workload import Arrivals, Traffic, Workload, workload_of
from agent.render.units import duration, listed, timestamp
from agent.schema.capacity import Mix, PerformanceModel

_Answer = TypeVar("_Answer")
_DAY = 86400
# A long history takes the server a while to read.
_TIMEOUT = 60.0
# The workers that are asked for a performance model, of those with the most usual weights.
_WORKERS_TO_TRY = 5


class _Figures(msgspec.Struct):
    requests_per_second: float = 0.0
    failures_per_second: float = 0.0
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    cache_hit_ratio: float = 0.0

    @property
    def mix(self) -> Mix | None:
        cached = self.cache_hit_ratio * (self.mean_prompt_tokens or 0)
        return mix_of(self.mean_prompt_tokens, self.mean_output_tokens, cached)


class _Sample(msgspec.Struct):
    time: int
    figures: _Figures


class _Series(msgspec.Struct):
    step: int
    samples: list[_Sample]


class _Demand(msgspec.Struct):
    demand: list[DemandPoint]


class _Model(msgspec.Struct):
    model: str | None = None
    weights: dict[str, float] = {}


class _Models(msgspec.Struct):
    models: list[_Model]


class _Worker(msgspec.Struct):
    last_seen: float
    status: own.Status


class ModelHistory:
    def __init__(self, url: str, ca_file: str | None, name: str | None) -> None:
        self._url = url
        self._ca_file = ca_file
        models = [
            model for model in self._get("/models", _Models, model=name).models if model.model
        ]
        if len(models) > 1 or not (models or name):
            raise UsageError(f"Choose a model with --model. {self._known_models()}")
        # A model whose workers have all been retired still has a history.
        self._model = models[0] if models else _Model(name)
        self._name = name_of(self._model.model)

    def typical_worker(self) -> SavedResult:
        """Return the performance model of a worker whose weight is near the median."""
        weights = {worker: weight for worker, weight in self._model.weights.items() if weight}
        median = sorted(weights.values())[len(weights) // 2] if weights else 0.0
        nearest = sorted(weights, key=lambda worker: abs(weights[worker] - median))
        for worker in nearest[:_WORKERS_TO_TRY]:
            found = self._get(f"/workers/{quote(worker, safe='')}", _Worker)
            result = own.of_status(found.status)
            if result.performance:
                result.file, result.time = f"worker {worker}", found.last_seen
                return result
        raise CommandError(
            f"No serving worker of {self._name} has a performance model. Give the results of a "
            f"load test or a calibration. {self._known_models()}"
        )

    def workload(self, seconds: float, model: PerformanceModel, lengths: Mix | None) -> Workload:
        """Return the traffic of the last `seconds`. `lengths` serve if none were recorded."""
        figures = self._figures_by_minute(seconds)
        rates = self._rates_by_minute(seconds, figures)
        if not any(rates.values()):
            raise CommandError(
                f"The server has recorded no requests for {self._name} in the last "
                f"{duration(seconds)}. {self._known_models()}"
            )
        usual = _mean_mix(figures) or lengths
        if usual is None:
            raise CommandError(
                f"The workers of {self._name} have not reported the lengths of their requests. "
                "Give --input-tokens and --output-tokens."
            )
        arrivals = [
            Arrivals(minute, rate * MINUTE, figures.get(minute, _Figures()).mix or usual)
            for minute, rate in sorted(rates.items())
        ]
        span = max(rates) + MINUTE - min(rates)
        workload, _ = workload_of(Traffic(arrivals, span), model, timestamp)
        recorded = len(rates) * MINUTE
        warnings = []
        if recorded < min(_DAY, seconds / 2):
            warnings.append(
                f"The history covers only {duration(recorded)}, and may miss the daily peak."
            )
        return workload._replace(
            # The minutes without a record are unknown, and not idle.
            mean_share=workload.mean_share * span / recorded,
            source=f"the history of {self._name}, {duration(span)} from {timestamp(min(rates))}",
            warnings=warnings,
        )

    def _figures_by_minute(self, seconds: float) -> dict[int, _Figures]:
        """The server gives single minutes only for a day, and longer periods before that."""
        figures = self._series(min(seconds, _DAY))
        if seconds > _DAY:
            day_start = time.time() - _DAY
            older = self._series(seconds).items()
            figures = {minute: each for minute, each in older if minute < day_start} | figures
        return figures

    def _series(self, seconds: float) -> dict[int, _Figures]:
        series = self._get("/models/series", _Series, **self._period(seconds))
        return {
            minute: sample.figures
            for sample in series.samples
            for minute in range(sample.time, sample.time + series.step, MINUTE)
        }

    def _rates_by_minute(self, seconds: float, figures: dict[int, _Figures]) -> dict[int, float]:
        """Return the demand, or for a minute that has none the requests that ended."""
        rates = {
            minute: each.requests_per_second + each.failures_per_second
            for minute, each in figures.items()
        }
        for point in self._get("/models/demand", _Demand, **self._period(seconds)).demand:
            if point.requests_per_second is None:
                continue
            # Reports that were delayed reach the workers' history, but not the demand.
            is_incomplete = point.is_held or not point.requests_per_second
            at_least = rates.get(point.time, 0.0) if is_incomplete else 0.0
            rates[point.time] = max(point.requests_per_second, at_least)
        return rates

    def _get(self, route: str, shape: type[_Answer], **query: object) -> _Answer:
        return fetch(self._url, route, shape, self._ca_file, query, _TIMEOUT)

    def _period(self, seconds: float) -> dict[str, object]:
        return {"model": self._model.model, "seconds": math.ceil(seconds)}

    def _known_models(self) -> str:
        models = self._get("/models", _Models).models
        names = [name_of(model.model) for model in models if model.model]
        return f"The server's workers have {listed(names)}." if names else "It has no workers."


def _mean_mix(figures: dict[int, _Figures]) -> Mix | None:
    finished = [
        Arrivals(minute, each.requests_per_second, each.mix)
        for minute, each in sorted(figures.items())
        if each.mix and each.requests_per_second
    ]
    return Traffic(finished, MINUTE).whole().mix if finished else None
