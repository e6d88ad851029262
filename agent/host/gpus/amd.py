"""AMD's GPUs, read from the files of the kernel's amdgpu driver. No ROCm library is loaded."""

import re
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from agent.host.gpus import vendors
from agent.host.gpus.amd_card import Card, text_in
from agent.host.gpus.driver import GpuDriver
from agent.host.gpus.visibility import named
from agent.schema.hardware import RESET, Gpu, GpuError

# For so many seconds an error may explain a crash.
_RECENT = 600.0
# ROCm opens every card that a process can see, and takes a little memory on each.
_LEAST_MEMORY_IN_USE = 16 * 2**20
# drm-memory-vram:	2068 KiB
_MEMORY = re.compile(r"^drm-(?:memory|resident)-(?:vram|gtt):\s+(\d+)(?: ([KMG])iB)?", re.MULTILINE)
_BYTES_PER = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_ADDRESS = re.compile(r"^drm-pdev:\s+(\S+)", re.MULTILINE)
# The power limit is among them because it is part of a calibration's fingerprint.
_LASTING_FIELDS = ("uuid", "name", "memory_total", "power_limit", "power_limit_default")
# HIP reads the first of these that is set.
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class Driver(GpuDriver):
    def __init__(self) -> None:
        # These are all by PCI address.
        self._cards: dict[str, Card] = {}
        self._known: dict[str, Gpu] = {}
        self._uncorrected: dict[str, int] = {}
        self._failed_at: dict[str, float] = {}
        # The addresses of the cards that each process uses, since the latest reading.
        self._used_by: dict[int, set[str]] = {}

    def read(self) -> list[Gpu] | None:
        self._used_by = {}
        self._cards = {card.address: card for card in _cards()}
        gpus = [self._read(index, card) for index, card in enumerate(self._cards.values())]
        gone = self._known.keys() - self._cards.keys()
        gpus += [replace(self._known[address], lost=True) for address in sorted(gone)]
        self.problem = None if gpus else "no card in /sys/class/drm uses AMD's driver"
        return gpus or None

    def pids_on(self, gpu: Gpu, among: Iterable[int]) -> set[int]:
        return {pid for pid in among if gpu.pci_bus_id in self._addresses_used_by(pid)}

    def visible_to(
        self, environment: Mapping[str, str], gpus: Sequence[Gpu], pid: int
    ) -> list[Gpu] | None:
        # A lost card had a place in the order, which is no longer known.
        if any(gpu.pci_bus_id not in self._cards for gpu in gpus):
            return None
        devices = self._devices_of(pid, gpus)
        hip_list = next(filter(None, map(environment.get, _HIP_VARIABLES)), None)
        for listed in (environment.get("ROCR_VISIBLE_DEVICES"), hip_list):
            if devices is not None and listed is not None:
                devices = _chosen(listed, devices)
        return None if devices is None else list({gpu.id: gpu for gpu in devices}.values())

    def _read(self, index: int, card: Card) -> Gpu:
        gpu = card.read()
        # A card that sleeps or is being reset keeps its identity.
        known = self._known.get(card.address, Gpu())
        for field in _LASTING_FIELDS:
            if getattr(gpu, field) is None:
                setattr(gpu, field, getattr(known, field))
        gpu.name = gpu.name or card.name_by_id
        gpu.id = gpu.uuid or f"{socket.gethostname()}:{card.address}"
        gpu.index = index
        gpu.errors = self._errors(card.address, gpu.ecc_uncorrected)
        lasting = (*_LASTING_FIELDS, "id", "index", "pci_bus_id")
        self._known[card.address] = Gpu(**{field: getattr(gpu, field) for field in lasting})
        return gpu

    def _errors(self, address: str, uncorrected: int | None) -> list[GpuError]:
        """Errors from before our start are no fault, since the card may have been reset since."""
        if uncorrected is not None:
            if uncorrected > self._uncorrected.get(address, uncorrected):
                self._failed_at[address] = time.monotonic()
            # A block that cannot be read lowers the total for a moment.
            self._uncorrected[address] = max(uncorrected, self._uncorrected.get(address, 0))
        if address not in self._failed_at:
            return []
        is_recent = time.monotonic() - self._failed_at[address] < _RECENT
        meaning = "data was lost in its memory or on a link"
        return [GpuError("an uncorrected ECC error", meaning, RESET, True, is_recent)]

    def _addresses_used_by(self, pid: int) -> set[str]:
        if pid not in self._used_by:
            files = vendors.ROOT.glob(f"proc/{pid}/fdinfo/*")
            self._used_by[pid] = set(filter(None, map(_address_in_use, files)))
        return self._used_by[pid]

    def _devices_of(self, pid: int, gpus: Sequence[Gpu]) -> list[Gpu] | None:
        """Return ROCm's devices for a process, in order. Each partition of a card is one.

        A container sees every card in /sys, but can open only those whose device files it has.
        """
        by_address = {gpu.pci_bus_id: gpu for gpu in gpus}
        cards = [(card.address, card.render_node) for card in self._cards.values()]
        try:
            granted = _device_files_of(pid)
        except OSError:
            return None
        return [
            by_address[address]
            for address, node in _compute_nodes() or cards
            if address in by_address and (granted is None or node is None or node in granted)
        ]


def _device_files_of(pid: int) -> list[str] | None:
    """Return the names in a process's /dev/dri, or None if it has no /dev to look at."""
    folder = vendors.ROOT / f"proc/{pid}/root/dev"
    try:
        return [path.name for path in (folder / "dri").iterdir()]
    except FileNotFoundError:
        return [] if folder.is_dir() else None


def _cards() -> list[Card]:
    """Return the cards in the order in which the driver found them."""
    folders = {
        int(found[1]): path / "device"
        for path in vendors.ROOT.glob("sys/class/drm/card*")
        if (found := re.fullmatch(r"card(\d+)", path.name))
    }
    cards = (Card.at(folders[number]) for number in sorted(folders))
    return list(filter(None, cards))


def _compute_nodes() -> list[tuple[str, str | None]]:
    """Return the PCI address and the device file of each of ROCm's devices, in its order."""
    nodes = {}
    for path in vendors.ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*/properties"):
        # A container may not read the nodes that it was not given.
        pairs = re.findall(r"^(\w+) (\d+)$", text_in(path) or "", re.MULTILINE)
        properties = {name: int(value) for name, value in pairs}
        if properties.get("simd_count"):
            # The lowest three bits number the partitions.
            bus, device = divmod(properties.get("location_id", 0) >> 3, 32)
            slot = f"{properties.get('domain', 0):04x}:{bus:02x}:{device:02x}"
            nodes[int(path.parent.name)] = (
                f"{slot}.0",
                f"renderD{properties.get('drm_render_minor')}",
            )
    return [nodes[number] for number in sorted(nodes)]


def _chosen(listed: str, devices: list[Gpu]) -> list[Gpu]:
    chosen: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        found = devices[int(entry) :][:1] if entry.isdecimal() else named(entry, devices)
        if len({gpu.id for gpu in found}) != 1:
            break  # an entry that is invalid ends the list
        chosen.append(found[0])
    return chosen


def _address_in_use(fdinfo: Path) -> str | None:
    text = text_in(fdinfo) or ""
    sizes = (int(count) * _BYTES_PER[unit] for count, unit in _MEMORY.findall(text))
    address = _ADDRESS.search(text)
    return address[1] if address and max(sizes, default=0) >= _LEAST_MEMORY_IN_USE else None
