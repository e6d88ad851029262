"""One AMD card's files in sysfs. Any of them may be absent, or fail while the card is reset."""

import re
from pathlib import Path
from typing import NamedTuple

from agent.schema.hardware import Gpu

_AMD = "0x1002"
# By the link's speed in GT/s.
_PCIE_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_PCIE_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
# A card that has fallen off the bus reads as all ones.
_WIDTH_OF_A_LOST_CARD = 63
# A card that draws this share of its power limit is held back by it.
_AT_THE_LIMIT = 0.97
# The performance levels that fix or limit the clock.
_SET_LEVELS = ("low", "manual", "perf_determinism", "profile_standard", "profile_min_sclk")
_ASLEEP = ("suspended", "suspending")


class Card(NamedTuple):
    folder: Path
    address: str
    # For a card without a product name. Twins are compared by name, so it holds the model's id.
    name_by_id: str

    @classmethod
    def at(cls, folder: Path) -> "Card | None":
        """Return None for another driver's card, and for a further partition of one of these."""
        lines = (text_in(folder / "uevent") or "").splitlines()
        facts = {key: value for key, _, value in (line.partition("=") for line in lines)}
        if facts.get("DRIVER") != "amdgpu":
            return None
        address = facts.get("PCI_SLOT_NAME") or str(folder.resolve())
        return cls(folder, address, f"AMD GPU {facts.get('PCI_ID', '').lower()}".strip())

    @property
    def render_node(self) -> str | None:
        return next((path.name for path in self.folder.glob("drm/renderD*")), None)

    def read(self) -> Gpu:
        unique_id = self._text("unique_id") or ""
        is_unique = re.fullmatch(r"[0-9a-f]{1,16}", unique_id) and int(unique_id, 16)
        gpu = Gpu(
            uuid=f"GPU-{unique_id:0>16}" if is_unique else None,
            name=self._text("product_name"),
            pci_bus_id=self.address,
            memory_total=self._number("mem_info_vram_total"),
            memory_used=self._number("mem_info_vram_used"),
            lost=False,
        )
        # Reading any of the other files would wake it.
        if self._text("power/runtime_status") not in _ASLEEP:
            gpu.utilization = _scaled(self._number("gpu_busy_percent"), 100)
            self._add_sensors(gpu)
            self._add_link(gpu)
            self._add_memory_errors(gpu)
        return gpu

    def _add_sensors(self, gpu: Gpu) -> None:
        sensors = min(self.folder.glob("hwmon/hwmon*"), default=None)
        if sensors is None:
            return

        def reading(name: str, per_unit: float) -> float | None:
            return _scaled(number_in(sensors / name), per_unit)

        average = reading("power1_average", 1e6)
        gpu.power = reading("power1_input", 1e6) if average is None else average
        gpu.power_limit = reading("power1_cap", 1e6) or None
        gpu.power_limit_default = reading("power1_cap_default", 1e6) or None
        megahertz = reading("freq1_input", 1e6)
        gpu.clock = None if megahertz is None else round(megahertz)
        # 1: 2100Mhz *
        levels = re.findall(r"(\d+) ?mhz", (self._text("pp_dpm_sclk") or "").lower())
        gpu.clock_max = max(map(int, levels), default=None)
        # Of the edge, the junction and the memory. Some cards have no sensor at the edge.
        heat = [(reading(f"temp{n}_input", 1e3), reading(f"temp{n}_crit", 1e3)) for n in (1, 2, 3)]
        gpu.temperature = next((now for now, _ in heat[:2] if now is not None), None)
        gpu.throttle_reasons = self._throttle_reasons(gpu, heat)

    def _throttle_reasons(
        self, gpu: Gpu, heat: list[tuple[float | None, float | None]]
    ) -> list[str] | None:
        """Infer them from the limits, since the card's own flags differ with each chip."""
        reasons = {}
        if too_hot := [now >= limit for now, limit in heat if now is not None and limit]:
            reasons["thermal"] = any(too_hot)
        if gpu.power is not None and gpu.power_limit:
            reasons["power_cap"] = gpu.power >= _AT_THE_LIMIT * gpu.power_limit
        if level := self._text("power_dpm_force_performance_level"):
            reasons["clock_setting"] = level in _SET_LEVELS
        return sorted(name for name, holds in reasons.items() if holds) if reasons else None

    def _add_link(self, gpu: Gpu) -> None:
        # Newer cards have a PCIe switch on board, behind which the link is always at its best.
        port = self.folder.resolve()
        while text_in(port.parent / "vendor") == _AMD:
            port = port.parent
        width = number_in(port / "current_link_width")
        widest = number_in(port / "max_link_width")
        gpu.lost = width == _WIDTH_OF_A_LOST_CARD
        gpu.pcie_width = width if width in _PCIE_WIDTHS else None
        gpu.pcie_width_max = widest if widest in _PCIE_WIDTHS else None
        gpu.pcie_generation = _generation(text_in(port / "current_link_speed"))
        gpu.pcie_generation_max = _generation(text_in(port / "max_link_speed"))

    def _add_memory_errors(self, gpu: Gpu) -> None:
        # Each block of the chip has a file with the lines "ue: 0" and "ce: 0".
        blocks = list(map(text_in, self.folder.glob("ras/*_err_count")))
        gpu.ecc_uncorrected = _total("ue", blocks)
        gpu.ecc_corrected = _total("ce", blocks)
        # 0x00000001 : 0x00001000 : R   for a page that is retired, P if pending and F if it failed
        pages = text_in(self.folder / "ras/gpu_vram_bad_pages", empty="")
        if pages is not None:
            flags = re.findall(r": ([RPF])$", pages, re.MULTILINE)
            gpu.remap_pending = "P" in flags
            gpu.remap_failed = "F" in flags

    def _text(self, name: str) -> str | None:
        return text_in(self.folder / name)

    def _number(self, name: str) -> int | None:
        return number_in(self.folder / name)


def text_in(path: Path, empty: str | None = None) -> str | None:
    """Return a file's text, or None if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip() or empty
    except OSError:
        return None


def number_in(path: Path) -> int | None:
    text = text_in(path) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _scaled(number: int | None, per_unit: float) -> float | None:
    return None if number is None else number / per_unit


def _generation(speed: str | None) -> int | None:
    # 16.0 GT/s PCIe
    found = re.match(r"(\d+(?:\.\d+)?) GT/s", speed or "")
    return _PCIE_GENERATIONS.get(float(found[1])) if found else None


def _total(kind: str, blocks: list[str | None]) -> int | None:
    counts = re.findall(rf"^{kind}: (\d{{1,18}})$", "\n".join(filter(None, blocks)), re.MULTILINE)
    return sum(map(int, counts)) if counts else None
