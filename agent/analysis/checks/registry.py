"""The list of checks, with the most important finding first."""

from agent.analysis.checks import bandwidth, engine, gpu_faults, traffic

CHECKS = (
    gpu_faults.GPU_FAULT,
    traffic.REQUESTS_FAILING,
    engine.CHANGED_AT_RESTART,
    engine.GPU_THROTTLED,
    engine.CPU_CONTENTION,
    engine.ENGINE_SLOWER,
    traffic.MODEL_RELOADS,
    traffic.LONGER_PROMPTS,
    traffic.CACHE_MISSES,
    traffic.LONGER_REPLIES,
    traffic.MORE_TRAFFIC,
    traffic.KV_CACHE_FULL,
    traffic.QUEUEING,
    engine.UNEXPLAINED_SLOWDOWN,
    bandwidth.BELOW_BANDWIDTH,
    gpu_faults.HOST_GPU_FAULT,
)
FINDING_IDS = tuple(check.id for check in CHECKS)
