"""The health states, and the one table of what each means for routing, paging and display."""

from enum import StrEnum, auto
from typing import Literal, NamedTuple

import msgspec

Tone = Literal["good", "busy", "idle", "warn", "bad"]


class HealthState(StrEnum):
    OK = auto()
    LOADING = auto()
    STUCK = auto()
    CALIBRATING = auto()
    SATURATED = auto()
    DEGRADED = auto()
    ASLEEP = auto()
    STALLED = auto()
    FAILED = auto()
    CRASH_LOOPING = auto()
    STOPPED = auto()
    UNREACHABLE = auto()
    BLIND = auto()
    UNKNOWN = auto()
    # Only the control server says this.
    SILENT = auto()

    @classmethod
    def _missing_(cls, value: object) -> "HealthState":
        return cls.UNKNOWN

    @property
    def traits(self) -> "Traits":
        return _TRAITS[self]


class Health(msgspec.Struct, frozen=True):
    state: HealthState = HealthState.UNKNOWN  # The state. Only the control server says `silent`.
    reason: str | None = None  # Why the worker is in that state.


class Traits(NamedTuple):
    tone: Tone
    is_serving: bool = False
    needs_action: bool = False
    # A worker keeps such a state when its reports end, since it says more than "silent" would.
    is_final: bool = False
    # An operator has asked for it.
    is_intended: bool = False
    # What to try when nothing more specific is known.
    hint: str | None = None


_OTHER = "other"
# The most urgent comes first. The plain strings are the problems that the control server finds,
# and the other labels that stand where a state does.
_TRAITS: dict[str, Traits] = {
    HealthState.CRASH_LOOPING: Traits(
        "bad",
        needs_action=True,
        is_final=True,
        hint="Run 'enginewatch inspect' on the engine's log.",
    ),
    HealthState.FAILED: Traits("bad", needs_action=True, is_final=True),
    HealthState.STALLED: Traits(
        "bad",
        needs_action=True,
        hint="Restart the engine. If it stalls again, run 'enginewatch stacks' on it first, and "
        "look for GPU errors in dmesg.",
    ),
    HealthState.STUCK: Traits(
        "bad",
        needs_action=True,
        hint="Check that the model's download or disk is making progress, and that every rank "
        "can reach the others (NCCL_DEBUG=INFO shows this). If this stage is simply slow, raise "
        "the sidecar's --stuck-after.",
    ),
    HealthState.UNREACHABLE: Traits(
        "bad",
        needs_action=True,
        hint="Check that the engine's process is alive and listens on the sidecar's "
        "--engine-url. If it is gone, look for the OOM killer in dmesg.",
    ),
    HealthState.SILENT: Traits(
        "bad",
        needs_action=True,
        hint="Check that the machine is up, that the sidecar is running, and that it can reach "
        "this server. If the worker is gone for good, retire it.",
    ),
    HealthState.DEGRADED: Traits(
        "warn",
        is_serving=True,
        needs_action=True,
        hint="Compare the worker's latency and traffic charts. If traffic grew, add workers "
        "or send this one less.",
    ),
    "duplicate_id": Traits("bad"),
    "too_few_workers": Traits("bad"),
    "high_burn_rate": Traits("bad"),
    "worse_rollout": Traits("bad"),
    "slow": Traits("warn"),
    "fatal": Traits("bad"),
    "ended": Traits("idle"),
    "survived": Traits("warn"),
    HealthState.BLIND: Traits("warn", is_serving=True),
    HealthState.SATURATED: Traits("warn", is_serving=True),
    _OTHER: Traits("warn"),
    HealthState.UNKNOWN: Traits("idle"),
    HealthState.LOADING: Traits("busy"),
    HealthState.CALIBRATING: Traits("busy", is_serving=True),
    HealthState.OK: Traits("good", is_serving=True),
    HealthState.ASLEEP: Traits("idle", is_intended=True),
    HealthState.STOPPED: Traits("idle", is_final=True, is_intended=True),
    "retired": Traits("idle"),
    "failing": Traits("bad"),
    "ready": Traits("good"),
    "done": Traits("good"),
}
_URGENCY = {label: rank for rank, label in enumerate(_TRAITS)}


def traits_of(label: str) -> Traits:
    """Return the traits of a health state, or of another label that is shown in its place."""
    return _TRAITS.get(label, _TRAITS[_OTHER])


def urgency(label: str) -> int:
    """Return a number that is lowest for the most urgent label."""
    return _URGENCY.get(label, _URGENCY[_OTHER])
