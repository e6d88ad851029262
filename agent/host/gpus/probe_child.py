"""The only module that imports torch. It measures the one device that it can see."""

import statistics
import sys
import time
from collections.abc import Callable

import msgspec
import torch

from agent.schema.hardware import Probe

_BUFFER_BYTES = 256 * 2**20
_GPU_SIDE = 8192
_CPU_SIDE = 1024
_CHECKED_ROWS = 32
# Of the largest entry. Half precision keeps three digits.
_TOLERANCE = 0.01
_BATCHES = 5
_BATCH_SECONDS = 0.1


def measure(name: str) -> Probe:
    on_gpu = name != "cpu"
    probe = Probe(device=name, name=_check_identity(name) if on_gpu else "CPU")
    device = "cuda" if on_gpu else "cpu"
    dtype, side = (torch.float16, _GPU_SIDE) if on_gpu else (torch.float32, _CPU_SIDE)
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    torch.manual_seed(0)
    left, right = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(2))
    product = torch.empty_like(left)
    seconds = _seconds_each(lambda: torch.matmul(left, right, out=product), wait)
    probe.dtype = str(dtype).removeprefix("torch.")
    probe.matmul_tflops = float(f"{2 * side**3 / seconds / 1e12:.4g}")
    probe.correct = agrees(left, right, product)
    probe.error = None if probe.correct else "The device computed a wrong matrix product."

    source = torch.ones(_BUFFER_BYTES, dtype=torch.uint8, device=device)
    copy = torch.empty_like(source)
    # A copy reads and writes each byte.
    seconds = _seconds_each(lambda: copy.copy_(source), wait)
    probe.memory_bandwidth = round(2 * _BUFFER_BYTES / seconds)
    if on_gpu:
        pinned = torch.ones(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
        seconds = _seconds_each(lambda: copy.copy_(pinned, non_blocking=True), wait)
        probe.host_to_device_bandwidth = round(_BUFFER_BYTES / seconds)
    return probe


def agrees(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> bool:
    """Checks rows from all over the product that was timed."""
    rows = slice(None, None, max(1, len(left) // _CHECKED_ROWS))
    reference = left[rows].cpu().double() @ right.cpu().double()
    error = (product[rows].cpu().double() - reference).abs().max()
    return bool(error <= _TOLERANCE * reference.abs().max())


def _check_identity(uuid: str) -> str:
    """Returns the device's name."""
    if not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} cannot use this GPU. Install a build for its driver."
        )
    properties = torch.cuda.get_device_properties(0)
    if str(properties.uuid).lower() != uuid.lower().removeprefix("gpu-"):
        sys.exit(f"PyTorch opened a different GPU, {properties.uuid}.")
    return str(properties.name)


def _seconds_each(work: Callable[[], object], wait: Callable[[], object]) -> float:
    def batch(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        return (time.perf_counter() - began) / count

    batch(1)  # loads kernels and touches memory
    count = max(1, int(_BATCH_SECONDS / batch(1)))
    return statistics.median(batch(count) for _ in range(_BATCHES))


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1])).decode())
