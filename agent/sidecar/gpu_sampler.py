"""Lists the GPUs on a thread of its own, since NVML can hang on a broken one."""

import threading
import time
from collections.abc import Callable

from agent.core.status import Gpu
from agent.hardware.gpus import list_gpus

_INTERVAL = 60.0
_FIRST_SAMPLE_WAIT = 10.0


class GpuSampler:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.gpus: list[Gpu] | None = None
        self._wait_until = time.monotonic() + _FIRST_SAMPLE_WAIT
        threading.Thread(target=self._run, args=(wake,), daemon=True).start()

    @property
    def pending(self) -> bool:
        return time.monotonic() < self._wait_until

    def _run(self, wake: Callable[[], None]) -> None:
        while True:
            self.gpus = list_gpus()
            self._wait_until = 0.0
            wake()
            time.sleep(_INTERVAL)
