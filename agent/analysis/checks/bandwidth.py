"""Compares a lone worker's decoding with what its GPU's memory bandwidth allows."""

import re
from collections.abc import Sequence

from agent.analysis.checks.check import Check
from agent.schema.calibration import Calibration
from agent.schema.capacity import Estimate, overhead_terms
from agent.schema.hardware import Gpu, Probe
from agent.schema.problems import Problem
from agent.schema.status import Recent

# In published results, dense models on one GPU reach a median of 65%.
_SLOW_SHARE = 0.4
# A quicker step is mostly the engine's own overhead, however small the weights are.
_MIN_STEP = 0.005
# Traffic shows a single reply's speed while it is this light, and its prompts are this short.
_MAX_RUNNING = 1.5
_MAX_PROMPT_TOKENS = 4096
_MIN_REQUESTS = 12
# In gigabytes a second, from the makers' data sheets. The first name that matches counts.
_BANDWIDTHS = {
    r"G?B[23]00": 7700,
    r"GH200": 4000,
    r"H200": 4800,
    r"H100 NVL": 3900,
    r"H[18]00 PCIe": 2000,
    r"H[18]00": 3350,
    r"H20": 4000,
    r"A[18]00.*80GB": 1935,
    r"A[18]00": 1555,
    r"L40S?|L20": 864,
    r"L4|T4": 300,
    r"A10G?": 600,
    r"A30": 933,
    r"A40": 696,
    r"V100S?": 900,
    r"GB10": 273,
    r"RTX PRO 6000": 1597,
    r"RTX 6000 Ada": 960,
    r"RTX A[56]000": 768,
    r"RTX 5090": 1792,
    r"RTX 5080": 960,
    r"RTX 4090": 1008,
    r"RTX 4080": 717,
    r"RTX 3090": 936,
    r"MI35[05]X": 8000,
    r"MI325X": 6000,
    r"MI300[AX]": 5300,
    r"MI2(?:10|50X?)": 1638,
    r"RX 7900 XTX": 960,
}

BELOW_BANDWIDTH = Check(
    "below_memory_bandwidth",
    "Check that all of the model is on the GPU, that CUDA graphs are on, that its quantization has "
    "a fast kernel, and that no other program uses the GPU or starves the engine of CPU time.",
)


def find_slow_decoding(
    weight_bytes: int, gpu: Gpu, probes: Sequence[Probe], step: float
) -> Problem | None:
    """For a dense model on this one GPU, whose single reply gets a token every `step` seconds."""
    bandwidth = bandwidth_of(gpu, probes)
    if bandwidth is None or step < _MIN_STEP:
        return None
    limit = bandwidth / weight_bytes
    if (share := 1 / step / limit) >= _SLOW_SHARE:
        return None
    text = (
        f"A single reply is generated at {1 / step:.0f} tokens/s, which is {share:.0%} of the "
        f"{limit:.0f} that the GPU's memory bandwidth allows for {weight_bytes / 1e9:.1f} GB of "
        "weights. Most dense models reach about 65%."
    )
    return Problem(BELOW_BANDWIDTH.id, text, BELOW_BANDWIDTH.hint)


def bandwidth_of(gpu: Gpu, probes: Sequence[Probe] = ()) -> float | None:
    """In bytes a second. A MIG instance or a laptop's GPU has only a part of its namesake's."""
    name = gpu.name or ""
    if gpu.mig_uuids or "Laptop" in name:
        return None
    for pattern, gigabytes in _BANDWIDTHS.items():
        if re.search(rf"\b(?:{pattern})\b", name):
            return gigabytes * 1e9
    return next((probe.memory_bandwidth for probe in probes if probe.device == gpu.uuid), None)


def lone_step(
    estimate: Estimate | None, calibration: Calibration | None, recent: Recent | None
) -> float | None:
    """The seconds between a single reply's tokens, by the most direct evidence."""
    if recent and (recent.finished or 0) >= _MIN_REQUESTS and (tpot := recent.latency.tpot):
        running = recent.running
        if running is None and (e2e := recent.latency.e2e):
            running = e2e.mean * (recent.requests_per_second or 0)
        is_short = (recent.mean_prompt_tokens or 0) <= _MAX_PROMPT_TOKENS
        if running is not None and running <= _MAX_RUNNING and is_short:
            return tpot.mean if tpot.approximate else min(tpot.mean, tpot.p50)
    if estimate and (model := estimate.model) and estimate.basis != "calibration":
        # The quick end of its range, so that a rough fit gives no finding.
        terms = overhead_terms(1, delay=0)
        return model.seconds(terms) - 2 * model.deviation(terms)
    if not calibration or calibration.stale or not calibration.sustained:
        return None
    alone = next((run.tpot for run in calibration.runs if run.concurrency == 1), None)
    return alone.p50 if alone and calibration.sustained.busy_host is None else None
