"""The fleet at a glance, as the Fleet page and `enginewatch fleet` show it."""

import msgspec

from agent.control.fleet.digest import RecentSummary
from agent.control.fleet.groups import Group
from agent.control.fleet.models import Model
from agent.schema.problems import Problem
from parsers.events import Load


class WorkerVerdict(msgspec.Struct):
    id: str
    # The health state, or `slow` or `duplicate_id` if that is more urgent.
    state: str
    reason: str | None
    model: str | None
    recent: RecentSummary
    load: Load
    findings: list[Problem]
    last_seen: float


class Verdicts(msgspec.Struct, kw_only=True):
    time: float
    serving: int
    # The workers that are not gone. A worker is gone if it is silent or stopped.
    present: int
    gone: int
    # Those of `gone` that were not stopped in order.
    silent: int = 0
    # Those of `present` that have not reported since the server was unavailable.
    awaited: int = 0
    # The workers with a problem, including the slow ones.
    need_action: int
    slow: int
    # The number of models whose present demand needs more workers than serve.
    short_models: int = 0
    # By cause, the most urgent first.
    problems: list[Group]
    models: list[Model]
    # The most urgent first.
    workers: list[WorkerVerdict] = []
