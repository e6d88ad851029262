"""Whether one calibration of 90 s predicts a simulated engine with 1,024 slots.

The engines have the costs of published deployments, and run in virtual time. They state neither
their slots nor their KV cache.
"""

# The engines are those of the tests, which have no annotations.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Iterator
from pathlib import Path

from agent.analysis.capacity.points import fit_points
from agent.analysis.capacity.prediction import predict
from agent.demo.profile import Profile, StepCosts
from agent.schema.capacity import Mix
from benchmarks.published import Deployment, read_deployments
from tests.support.large_engine import LargeEngine

DEPLOYMENTS = (
    "aic-h100-Llama-3.1-8B-Instruct-trtllm-tp4",
    "aic-h100-Qwen3-32B-vllm-tp2",
    "imax-h200-70b-fp8-vllm-tp1",
    "imax-b200-70b-fp8-vllm-tp8",
    "imax-h200-gptoss-fp4-vllm-tp1",
    "imax-h200-dsr1-fp8-sglang-tp8",
)
_WORKLOADS = ((200, 500), (1000, 150), (1000, 1000), (4000, 300))
_SLOTS = 1024
_CONTEXT = 16384
_BATCH_TOKENS = 8192
# For the deployments whose cache was not published.
_USUAL_KV_TOKENS = 1_000_000


def engine_like(deployment: Deployment, slots: int = _SLOTS) -> LargeEngine:
    points = [point for sweep in deployment.sweeps for point in sweep]
    profile = Profile(
        "vllm",
        slots=slots,
        context_tokens=_CONTEXT,
        costs=StepCosts(jitter=0.03),
        batch_tokens=_BATCH_TOKENS,
        cache_limit=deployment.limits.kv_tokens or _USUAL_KV_TOKENS,
    )
    return LargeEngine(profile, fit_points(points, deployment.limits).costs)


def measure(_: Path) -> Iterator[tuple[str, str]]:
    by_name = {deployment.name: deployment for deployment in read_deployments()}
    for name in DEPLOYMENTS:
        engine = engine_like(by_name[name])
        result = engine.calibrate()
        held, model = result.sustained, result.performance
        yield name, f"knee at {held.concurrency} ({held.limited_by}); {model.slots} slots"
        for lengths in _WORKLOADS:
            truth, found = engine.saturated_rate(*lengths), predict(model, Mix(*lengths))
            assert found is not None
            where = "inside" if found.low <= truth <= found.high else "OUTSIDE"
            error = found.requests_per_second / truth - 1
            figures = f"{error:+.0%}; {truth:.3g} is {where} {found.low:.3g} to {found.high:.3g}"
            yield "  {}/{} tokens".format(*lengths), figures
