"""What a check is, and what it is given."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from agent.analysis.traffic.interval import Interval
from agent.schema.hardware import Gpu
from agent.schema.problems import Problem

# A figure has changed, or has changed much, when it is so many times the usual one.
CHANGED = 1.3
MUCH_CHANGED = 1.5
# What a cause of a slowdown blames: what each request asks for, how many arrive, the engine and
# its machine, or a limit that the engine has reached.
Blame = Literal["work", "load", "engine", "limit"]


class Comparison(NamedTuple):
    """The worker's latest traffic beside its usual traffic."""

    now: Interval
    usual: Interval
    # How the engine's set-up differs from that of `usual`.
    changes: Sequence[str] = ()
    gpu_slowdown: str | None = None
    # By the performance model, how many times as long the same work takes.
    model_ratio: float | None = None
    # A queue is already a finding. It stays one at half the length, so that it does not flap.
    has_queue: bool = False


class Check(NamedTuple):
    """One finding, and the ways in which it can be found."""

    id: str
    # A remedy of the same name in a rule file takes its place.
    hint: str = ""
    # Returns the finding in words, or None if it does not hold.
    describe: Callable[[Comparison], str | None] = lambda _: None
    # With this it is a finding by itself, once it shows in every part of the period.
    shows_in: Callable[[Interval], object] | None = None
    # With this it is offered as a cause when the worker has become slower.
    blames: Blame | None = None
    # The latency that it shows in most plainly, if that one has risen.
    latency: str | None = None
    # Returns a fault of the hardware, which is a finding at once.
    find_fault: Callable[[list[Gpu] | None], Problem | None] = lambda _: None
    # That fault makes the worker degraded.
    degrades: bool = False
