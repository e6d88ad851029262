"""The status document. Every field has a default, so that either end can be the newer one."""

import msgspec

from agent.schema.calibration import Calibration
from agent.schema.capacity import Estimate
from agent.schema.hardware import Gpu, Host, Probe, ProcessTree
from agent.schema.health import Health
from agent.schema.histogram import Latency
from agent.schema.problems import Fault, Problem
from agent.schema.setup import EngineSetup
from parsers.events import EngineLimits, Facts, Load, Phase, Setting


class StageTime(msgspec.Struct):
    name: str
    seconds: float | None = None


class Startup(msgspec.Struct):
    stage: str | None = None
    waiting_on: list[int] = []
    seconds: float | None = None
    progress: float | None = None
    ranks: int | None = None
    stages: list[StageTime] = []


class Requests(msgspec.Struct):
    finished: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    calibration: int | None = None
    embeddings: int | None = None
    # These are of clients' requests alone. Each arrival succeeds, or is in one of the other five.
    arrivals: int | None = None
    failed: int | None = None
    # The client left before its first token, or after it.
    abandoned: int | None = None
    cancelled: int | None = None
    invalid: int | None = None
    open: int | None = None


class Latencies(msgspec.Struct):
    e2e: Latency | None = None
    queue: Latency | None = None
    ttft: Latency | None = None
    tpot: Latency | None = None
    time_per_token: Latency | None = None


class Lines(msgspec.Struct):
    read: int = 0
    unreadable: int = 0
    oversized: int = 0
    gaps: int = 0


class Status(Facts):
    """What a log alone can tell."""

    backend: str | None = None
    phase: Phase = "unknown"
    starts: int = 0
    startup: Startup = msgspec.field(default_factory=Startup)
    capacity: EngineLimits = msgspec.field(default_factory=EngineLimits)
    load: Load = msgspec.field(default_factory=Load)
    requests: Requests = msgspec.field(default_factory=Requests)
    latency: Latencies = msgspec.field(default_factory=Latencies)
    errors: dict[str, int] = {}
    failure: Fault | None = None
    lines: Lines = msgspec.field(default_factory=Lines)
    settings: dict[str, Setting] = {}
    # What the start shows to be slow or unintended.
    advice: list[str] = []
    # Those on the engine's command line that change its speed.
    flags: dict[str, Setting] | None = None
    # How this start differs from the one before, such as "KV cache tokens: 23,296 to 768".
    restart_changes: list[str] = []
    # Requests that lost their place in the KV cache, and were run again.
    preemptions: int | None = None


class Recent(msgspec.Struct):
    """Clients' traffic in the last `seconds`, without calibration, warm-up and our own probes."""

    seconds: float
    # Successful requests, including embeddings.
    requests_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None
    # Failed and abandoned requests, over those and the successes.
    error_ratio: float | None = None
    latency: Latencies = msgspec.field(default_factory=Latencies)
    # Requests that ended in any way, and the growth in open ones.
    arrivals_per_second: float | None = None
    finished: int | None = None
    failed: int | None = None
    abandoned: int | None = None
    preemptions: int | None = None
    # The rest are means over the period.
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    # The share of prompt tokens that came from the prefix cache.
    cache_hit_ratio: float | None = None


class LiveStatus(Status):
    """What a running sidecar knows."""

    id: str | None = None
    agent_version: str | None = None
    labels: dict[str, str] = {}
    host: Host | None = None
    gpus: list[Gpu] | None = None
    process: ProcessTree | None = None
    # From before the engine was started.
    gpu_probes: list[Probe] = []
    price_per_hour: float | None = None
    advertise_url: str | None = None
    health: Health = Health()
    # The Unix time at which a state that needs action began, and what to try if the sidecar knows.
    health_since: float | None = None
    health_hint: str | None = None
    # The sidecar is still reading what was in the log when it started, so the totals are too low.
    catching_up: bool = False
    calibration: Calibration | None = None
    # Why there is no current calibration.
    calibration_note: str | None = None
    # `load`, and what the totals have just gained, may be calibration's and so no demand.
    load_is_calibration: bool = False
    # The id of the control server's last request to recalibrate.
    last_request: str | None = None
    sources: dict[str, str | None] = {}
    # Troubles of the sidecar itself, such as a full disk.
    warnings: list[str] = []
    recent: Recent | None = None
    # The same over at most a minute, which is what the control server's history keeps.
    last_minute: Recent | None = None
    # The most important first.
    findings: list[Problem] = []
    # The worker fails nearly every request.
    fails_most_requests: bool = False
    # Its capacity for its present traffic, or why that is not known.
    estimate: Estimate | None = None
    estimate_note: str | None = None

    @property
    def setup(self) -> EngineSetup:
        return EngineSetup(
            self.backend, self.engine_version, self.model, self.settings, self.flags, self.capacity
        )
