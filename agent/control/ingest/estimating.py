"""A worker's capacity and arrivals, from whichever evidence its status has."""

from msgspec.structs import replace

from agent.control.fleet.bounds import bounded, short
from agent.control.fleet.digest import Arrivals, CalibrationSummary, Digest, EstimateSummary
from agent.schema.calibration import Workload
from agent.schema.capacity import Estimate, Mix
from agent.schema.changes import Traffic
from agent.schema.status import LiveStatus, Recent

_LEAST_RATE = 1e-9


def estimate_of(
    status: LiveStatus, calibration: CalibrationSummary | None
) -> EstimateSummary | None:
    """Return the sidecar's estimate, or else what its upper bound or its calibration shows."""
    if status.estimate and (own := _summary(status.estimate)):
        return own
    if bound := bounded(status.estimate_bound):
        return EstimateSummary(rate=bound, is_upper_bound=True)
    if not (calibration and calibration.is_full_capacity and status.calibration):
        return None
    found = _from_calibration(calibration, status.calibration.workload, status.recent or Recent(0))
    return found if found and bounded(found.rate) and found.rate > _LEAST_RATE else None


def arrivals_of(
    status: LiveStatus | Traffic, digest: Digest, last: Digest, sent: float
) -> Arrivals | None:
    """Return the last minute's arrivals. A status that has none leaves the earlier ones."""
    period = status.last_minute or status.recent
    rate = bounded(period.arrivals_per_second) if period else None
    if rate is None:
        rate = _implied_by_load(digest)
    if rate is None:
        return last.arrivals
    since = sent - ((period and bounded(period.seconds)) or 0)
    if last.arrivals and last.arrivals.time == last.sent:
        since = min(since, last.arrivals.since)
    return Arrivals(rate=rate, time=sent, since=since)


def _summary(estimate: Estimate) -> EstimateSummary | None:
    rate = bounded(estimate.requests_per_second)
    if not (rate and rate > _LEAST_RATE):
        return None
    return EstimateSummary(
        rate=rate,
        high=bounded(estimate.high),
        basis=short(estimate.basis),
        workload=_if_real(estimate.workload),
        model=estimate.model and replace(estimate.model, uncertainty=[]),
    )


def _if_real(mix: Mix | None) -> Mix | None:
    if mix and 1e-3 < mix.input_tokens < 1e15 and 1e-3 < mix.output_tokens < 1e15:
        return mix
    return None


def _from_calibration(
    result: CalibrationSummary, workload: Workload | None, recent: Recent
) -> EstimateSummary | None:
    estimate = EstimateSummary(rate=result.rate, basis="calibration", units_per_request=1.0)
    has_traffic = bool(recent.arrivals_per_second)
    if result.makes_images:
        return replace(estimate, unit="images")
    if result.makes_embeddings:
        # A request may hold many inputs, and only its length shows how many.
        length = bounded(recent.mean_prompt_tokens)
        if not (length and workload and 0 < workload.input_tokens < 1e15):
            return replace(estimate, unit="embeddings", is_upper_bound=has_traffic)
        inputs = max(1.0, length / workload.input_tokens)
        return replace(
            estimate, unit="embeddings", rate=result.rate / inputs, units_per_request=inputs
        )
    # A calibration says too little about text of other lengths.
    mix = workload and _if_real(Mix(workload.input_tokens, workload.output_tokens))
    if has_traffic or not mix:
        return None
    return EstimateSummary(rate=result.rate / mix.output_tokens, basis="calibration", workload=mix)


def _implied_by_load(digest: Digest) -> float | None:
    """Return the arrivals of an engine that counts none, from how full it is."""
    result, estimate, load = digest.calibration, digest.estimate, digest.load
    if not (result and estimate) or digest.load_is_calibration or digest.catching_up:
        return None
    shares = []
    if load.running is not None:
        shares.append((load.running + (load.waiting or 0)) / result.concurrency)
    if load.output_tokens_per_second is not None and result.makes_text:
        shares.append(load.output_tokens_per_second / result.rate)
    return bounded(max(shares) * estimate.rate) if shares else None
