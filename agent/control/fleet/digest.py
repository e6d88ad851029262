"""The part of a worker's status that views of the whole fleet need.

It is stored, so a field may be added with a default, and never renamed.
"""

import functools
from collections.abc import Hashable
from typing import Any, Literal

import msgspec

from agent.control.fleet.builds import Deployment
from agent.control.fleet.counted import Counted
from agent.control.fleet.troubles import Trouble
from agent.schema.calibration import is_lower_bound, is_noisy
from agent.schema.capacity import Mix, PerformanceModel
from agent.schema.health import Health
from agent.schema.histogram import Latency
from agent.schema.problems import Problem
from parsers.events import Load

Unit = Literal["output_tokens", "images", "embeddings"]
_COMMON_VALUES = (
    "health",
    "backend",
    "engine_version",
    "model_source",
    "served_model",
    "gpu",
    "setup",
)
_COMMON_DICTS = ("labels", "latency_limits")
_NOTHING: list[Any] = []


class _Part(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    pass


class CalibrationSummary(_Part):
    """A calibration's result."""

    rate: float
    concurrency: int
    makes_images: bool = False
    makes_embeddings: bool = False
    spread: float | None = None
    limited_by: str = ""
    # The sidecar says so for a reason that `limited_by` does not give, such as a busy host.
    may_be_higher: bool = False
    time: float | None = None
    engine_version: str | None = None
    # Equal for results that can be compared.
    twins: str = ""

    @property
    def unit(self) -> str:
        if self.makes_embeddings:
            return "embeddings/s"
        return "images/s" if self.makes_images else "output tokens/s"

    @property
    def makes_text(self) -> bool:
        return not (self.makes_images or self.makes_embeddings)

    @property
    def is_noisy(self) -> bool:
        return is_noisy(self.spread)

    @property
    def is_lower_bound(self) -> bool:
        return self.may_be_higher or is_lower_bound(self.limited_by)

    @property
    def is_full_capacity(self) -> bool:
        return not (self.is_noisy or self.is_lower_bound)


class EstimateSummary(_Part):
    """A worker's capacity for its present traffic, in requests per second."""

    rate: float
    high: float | None = None
    basis: str | None = None
    workload: Mix | None = None
    # Without its uncertainty, for which `high` stands in.
    model: PerformanceModel | None = None
    # What the engine makes, and how many of them for a request if `workload` does not say.
    unit: Unit = "output_tokens"
    units_per_request: float | None = None
    # The capacity is known only to be at most `rate`.
    is_upper_bound: bool = False

    @property
    def request_size(self) -> float | None:
        """The number of output tokens, images or embeddings that a request asks for."""
        return self.workload.output_tokens if self.workload else self.units_per_request


class Arrivals(_Part):
    """The requests per second that arrived in the minute before `time`, by the server's clock."""

    rate: float
    time: float
    # Since when they have been counted without a break.
    since: float


class HardwareSummary(_Part):
    """What may explain a slow worker. Of several GPUs, the worst."""

    power_limit: float | None = None
    power_limit_default: float | None = None
    temperature: float | None = None
    throttle_reasons: list[str] = []
    pcie_width: float | None = None
    pcie_generation: float | None = None
    # The codes of hardware faults. Earlier releases stored NVIDIA's bare numbers.
    errors: list[int | str] = msgspec.field(default_factory=list, name="xids")
    ecc_uncorrected: float | None = None
    tflops: float | None = None
    cpus: float | None = None
    cpu_usage: float | None = None

    @property
    def error_codes(self) -> str:
        return ", ".join(code if isinstance(code, str) else f"Xid {code}" for code in self.errors)


class Demand(_Part, omit_defaults=False):
    """Clients' recent traffic, without calibration."""

    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None


class RecentSummary(_Part):
    """Clients' traffic in the sidecar's own window."""

    seconds: float | None = None
    requests_per_second: float | None = None
    error_ratio: float | None = None
    ttft: Latency | None = None
    e2e: Latency | None = None
    # What clients ask for, including the requests that fail or wait.
    demand: Demand | None = None


class Spell(_Part):
    """The event with which the present stall or stuck start began, so that stacks can be added."""

    sequence: int
    time: float
    cause: str
    # The summary of the hang that the event has.
    hang: str | None = None


class Digest(_Part):
    # By the worker's clock: this report, and the first of its epoch.
    time: float = 0.0
    began: float = 0.0
    host: str | None = None
    health: Health = Health()
    # The other times are by the server's clock. `sent` is that of this report.
    sent: float | None = None
    # When the health state began, or was first seen if it `began_earlier`.
    since: float | None = None
    began_earlier: bool = False
    goodbye: bool = False
    # Its totals are taking in the history of its log.
    catching_up: bool = False
    # The first and the latest report of a run of failures.
    failures: tuple[float, float] | None = None
    # When the latest calibration result arrived.
    calibrated: float | None = None
    rival_seen: float | None = None
    rival_reports: int = 0
    # It lasts through a restart, until the engine serves or is stopped.
    trouble: Trouble | None = None
    spell: Spell | None = None
    counted: Counted | None = None
    deployment: Deployment | None = None
    backend: str | None = None
    engine_version: str | None = None
    # What the engine loaded, such as a path, and the name under which it serves that.
    model_source: str | None = msgspec.field(default=None, name="model")
    served_model: str | None = None
    engine_url: str | None = None
    # What was last known of the engine, which neither a goodbye nor a sidecar's restart changes.
    takes_requests: bool | None = None
    has_lost_gpu: bool = False
    arrivals: Arrivals | None = None
    labels: dict[str, str] = {}
    gpu: str | None = None
    gpu_count: int | None = None
    starts: int = 0
    is_ready: bool = False
    load: Load = msgspec.field(default_factory=Load)
    load_is_calibration: bool = False
    p95: float | None = None
    errors: float | None = None
    price_per_hour: float | None = None
    advertise_url: str | None = None
    calibration: CalibrationSummary | None = msgspec.field(default=None, name="rating")
    # The latest is last, and may be stale.
    calibrations: list[CalibrationSummary] = msgspec.field(default_factory=list, name="ratings")
    # The stored load curve's checksum, and the stored histograms' minute and count.
    curve: int | None = None
    histograms: tuple[int, float] | None = None
    hardware: HardwareSummary = msgspec.field(default_factory=HardwareSummary, name="clues")
    recent: RecentSummary | None = None
    # By column: the figures in the table of workers that no other field holds.
    columns: dict[str, float] = {}
    estimate: EstimateSummary | None = None
    # Equal for workers whose estimates can be compared.
    setup: str | None = None
    findings: list[Problem] = []
    fails_most_requests: bool = False
    # The limits on the recent p95, by the latency's name.
    latency_limits: dict[str, float] = {}
    restart_changes: list[str] = []
    # The minute of this report, and the total of errors when that minute began.
    minute: int | None = None
    earlier_errors: float | None = None

    @property
    def model(self) -> str | None:
        """The name that clients ask for."""
        return self.served_model or self.model_source

    def is_like(self, other: "Digest") -> bool:
        """Whether both are of the same engine in the same state."""
        is_same_state = self.health is other.health and self.since == other.since
        return is_same_state and (self.model, self.engine_url) == (other.model, other.engine_url)

    def drop_what_only_ingest_reads(self) -> None:
        self.counted = self.histograms = self.curve = None

    def share_common_parts(self) -> None:
        """Hold one copy in memory of what most of a fleet has in common. It may then not change."""
        for name in _COMMON_VALUES:
            setattr(self, name, _shared(getattr(self, name)))
        for name in _COMMON_DICTS:
            setattr(self, name, _shared_dict(*getattr(self, name).items()))
        self.findings = self.findings or _NOTHING
        self.restart_changes = self.restart_changes or _NOTHING
        if self.calibration and self.calibrations[-1:] == [self.calibration]:
            self.calibration = self.calibrations[-1]


@functools.lru_cache(maxsize=4096)
def _shared(value: Hashable) -> Hashable:
    return value


@functools.lru_cache(maxsize=4096)
def _shared_dict(*items: tuple[str, Hashable]) -> dict[str, Hashable]:
    return dict(items)
