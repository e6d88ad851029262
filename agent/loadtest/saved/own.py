"""What `bench`, `calibrate` and `status` print with --json."""

import msgspec

from agent.engines.fields import Json
from agent.loadtest.generator.results import BenchResult, BenchRun, Level
from agent.loadtest.saved.figures import measured, mix_of
from agent.loadtest.saved.result import SavedResult, SavedRun, Timing
from agent.schema.calibration import Calibration, Run, Setup
from agent.schema.capacity import Estimate, Mix
from agent.schema.histogram import Latency

BENCH = "enginewatch bench"
CALIBRATE = "enginewatch calibrate"
STATUS = "enginewatch status"
TOOLS = (BENCH, CALIBRATE, STATUS)


class Status(msgspec.Struct):
    """The parts of a status that say what its worker can take."""

    backend: str | None = None
    engine_version: str | None = None
    model: str | None = None
    estimate: Estimate | None = None
    calibration: Calibration | None = None


def read(document: Json) -> SavedResult | None:
    if "sustained" in document:
        return of_calibration(msgspec.convert(document, Calibration))
    if "phase" in document:
        return of_status(msgspec.convert(document, Status))
    if "runs" in document:
        return of_bench(msgspec.convert(document, BenchResult))
    return None


def of_bench(result: BenchResult) -> SavedResult:
    return SavedResult(
        tool=BENCH,
        model=result.model,
        time=result.time,
        setup=result.setup or Setup(backend=result.backend, engine_version=result.engine_version),
        runs=[_bench_run(run) for run in result.runs],
        error=result.error,
        interrupted=result.interrupted,
    )


def of_calibration(result: Calibration) -> SavedResult:
    workload = result.workload
    mix = mix_of(workload.input_tokens, workload.output_tokens) if workload else None
    return SavedResult(
        tool=CALIBRATE,
        model=result.model,
        time=result.time,
        setup=result.setup,
        runs=[_run(run, mix) for run in result.runs],
        error=result.error,
        calibration=result,
        performance=None if result.stale else result.performance,
    )


def of_status(status: Status) -> SavedResult:
    calibrated = of_calibration(status.calibration or Calibration())
    engine = Setup(backend=status.backend, engine_version=status.engine_version)
    return SavedResult(
        tool=STATUS,
        model=status.model or calibrated.model,
        setup=calibrated.setup or engine,
        performance=(status.estimate and status.estimate.model) or calibrated.performance,
    )


def _run(run: Run, mix: Mix | None) -> SavedRun:
    latencies = {"ttft": run.ttft, "tpot": run.tpot, "itl": run.itl, "e2e": run.e2e}
    if min(run.succeeded, run.failed) < 0:
        raise msgspec.ValidationError("A count of requests is negative")
    return SavedRun(
        level=Level(concurrency=run.concurrency, rate=run.rate),
        succeeded=run.succeeded,
        failed=run.failed,
        requests_per_second=measured(run.requests_per_second),
        output_tokens_per_second=measured(run.output_tokens_per_second),
        images_per_second=run.images_per_second,
        embeddings_per_second=run.embeddings_per_second,
        mix=mix,
        timings={name: _timing(latency) for name, latency in latencies.items() if latency},
        client_bound=run.client_bound,
    )


def _bench_run(run: BenchRun) -> SavedRun:
    mix = None
    if run.prompt_tokens and run.output_tokens:
        cached = (run.cached_tokens or 0) / max(1, run.succeeded)
        mix = mix_of(run.prompt_tokens.mean, run.output_tokens.mean, cached)
    saved = _run(run, mix)
    saved.level = Level(concurrency=run.concurrency, rate=run.rate, time_scale=run.time_scale)
    for name, spread in {"ttft": run.ttft, "tpot": run.tpot, "e2e": run.e2e}.items():
        if spread:
            noise = run.noise.get(name, 0.0)
            saved.timings[name] = saved.timings[name]._replace(stddev=spread.stddev, noise=noise)
    return saved


def _timing(latency: Latency) -> Timing:
    return Timing(latency.mean, p50=latency.p50, p95=latency.p95, p99=latency.p99)
