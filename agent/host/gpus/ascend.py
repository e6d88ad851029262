"""Huawei's Ascend NPUs, which are known only by their device files and have no UUIDs."""

import socket
from collections.abc import Mapping, Sequence

from agent.host.gpus import vendors
from agent.host.gpus.driver import GpuDriver
from agent.host.gpus.visibility import listed_in
from agent.schema.hardware import Gpu


class Driver(GpuDriver):
    def read(self) -> list[Gpu] | None:
        numbers = (path.name.removeprefix("davinci") for path in vendors.ROOT.glob("dev/davinci*"))
        indices = sorted(int(number) for number in numbers if number.isdecimal())
        host = socket.gethostname()
        return [Gpu(name="Ascend NPU", id=f"{host}:{n}", index=n) for n in indices] or None

    def visible_to(
        self, environment: Mapping[str, str], gpus: Sequence[Gpu], pid: int
    ) -> list[Gpu] | None:
        return listed_in(environment.get("ASCEND_RT_VISIBLE_DEVICES"), gpus, has_order=True)
