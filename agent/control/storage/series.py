"""Reads the history of a worker or a model, and the events to mark on its charts."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import BigInteger, ColumnElement, Connection, cast, func, literal, select

from agent.control.fleet.demand import DemandPoint
from agent.control.fleet.figures import Sample, Series
from agent.control.fleet.history import Event
from agent.control.storage.database import storable
from agent.control.storage.rollups import LONG_STEP, MINUTE, Scope, decode_figures, decode_point
from agent.control.storage.schema import demand, events, history, rollups

_DAY = 86400
# Starts that lie closer together than this share of the period get one mark.
_MARK_WIDTH = 1 / 60
_MAX_MARKED_WORKERS = 10_000
_MAX_FINDINGS = 200
# A period's models are looked for in this many of its minutes.
_MINUTES_SEARCHED = 400
_decode_demand = msgspec.json.Decoder(DemandPoint).decode


class Grid(NamedTuple):
    """A period, and the length of each of its samples."""

    start: float
    end: float
    step: int
    # Only one sample in so many is read.
    thinning: int = 1

    @property
    def spacing(self) -> int:
        return self.step * self.thinning

    def within(self, most: int, lines: int) -> "Grid":
        """Return a grid on which this number of lines have about `most` samples in all."""
        count = max(1, lines) * (self.end - self.start) / self.step
        return self._replace(thinning=max(1, math.ceil(count / most)))

    @property
    def first(self) -> int:
        """The start of the sample in which the period begins."""
        return int(self.start // self.step * self.step)


class PastFinding(NamedTuple):
    worker: str
    start: float
    end: float
    text: str


def grid_for(start: float, end: float, now: float, history_days: float) -> Grid:
    """Return a grid by the minute for up to a day whose minutes are kept, or else by 15 minutes."""
    has_minutes = round(end - start) <= _DAY and round(now - start) <= history_days * _DAY
    return Grid(start, end, MINUTE if has_minutes else LONG_STEP)


def read(
    connection: Connection, scope: Scope, name: str, seconds: float, now: float, history_days: float
) -> Series:
    """Return the last `seconds`, oldest first."""
    grid = grid_for(now - seconds, now, now, history_days)
    return Series(grid.step, samples(connection, scope, [name], grid)[name])


def samples(
    connection: Connection, scope: Scope, names: Collection[str], grid: Grid
) -> dict[str, list[Sample]]:
    """Return the samples of each of these workers or models, oldest first."""
    found: dict[str, list[Sample]] = {storable(name): [] for name in names}
    if (scope, grid.step) == ("worker", MINUTE):
        minutes = select(*history.c["worker", "minute", "point"]).where(
            history.c.worker.in_(found),
            _is_on(grid, history.c.minute, MINUTE, unit=MINUTE),
        )
        for name, minute, point in connection.execute(minutes.order_by(history.c.minute)):
            found[name].append(Sample(minute * MINUTE, decode_point(point).known_figures))
    else:
        query = select(*rollups.c["name", "start", "figures"]).where(
            rollups.c.scope == scope,
            rollups.c.name.in_(found),
            rollups.c.step == grid.step,
            _is_on(grid, rollups.c.start, grid.step),
        )
        for name, start, figures in connection.execute(query.order_by(rollups.c.start)):
            found[name].append(Sample(start, decode_figures(figures)))
    return {name: found[storable(name)] for name in names}


def demand_of(
    connection: Connection, names: Collection[str], grid: Grid
) -> dict[str, list[DemandPoint]]:
    """Return each model's demand in the first minute of each sample, oldest first."""
    query = select(*demand.c["model", "point"]).where(
        demand.c.model.in_([storable(name) for name in names]),
        _is_on(grid, demand.c.start, MINUTE),
    )
    found = defaultdict(list)
    for name, point in connection.execute(query.order_by(demand.c.start)):
        found[name].append(_decode_demand(point))
    return {name: found[storable(name)] for name in names}


def models_in(connection: Connection, grid: Grid) -> list[str]:
    """Return the models that have a demand in the period, including those that have since gone."""
    in_period = _is_on(grid.within(_MINUTES_SEARCHED, 1), demand.c.start, MINUTE)
    return list(connection.scalars(select(demand.c.model).where(in_period).distinct()))


def beginning(connection: Connection) -> float | None:
    """Return the time of the oldest minute of any model's demand."""
    oldest: int | None = connection.scalar(select(func.min(demand.c.start)))
    return oldest


def starts(connection: Connection, names: Sequence[str], grid: Grid) -> list[Event]:
    """Return the starts of these workers' engines. Those that are close together become one."""
    text = events.c.worker + literal(": ") + events.c.text if len(names) > 1 else events.c.text
    width = (grid.end - grid.start) * _MARK_WIDTH
    slot = cast(events.c.time / width, BigInteger).label("slot")
    query = select(slot, func.min(events.c.time), func.min(text), func.count()).where(
        events.c.kind == "start",
        events.c.time.between(grid.start, grid.end),
        events.c.worker.in_(names[:_MAX_MARKED_WORKERS]),
    )
    return [
        Event(time, "start", f"{sample} (and {count - 1:,} more)" if count > 1 else sample)
        for _, time, sample, count in connection.execute(query.group_by("slot"))
    ]


def past_findings(connection: Connection, names: Sequence[str], grid: Grid) -> list[PastFinding]:
    """Return the findings of these workers that overlap the period and have ended."""
    query = select(*events.c["worker", "since", "time", "text", "evidence"]).where(
        events.c.kind == "finding_ended",
        events.c.time >= grid.start,
        events.c.since <= grid.end,
        events.c.worker.in_(names[:_MAX_MARKED_WORKERS]),
    )
    rows = connection.execute(query.order_by(events.c.time.desc()).limit(_MAX_FINDINGS))
    return [
        PastFinding(worker, start, end, " ".join(msgspec.json.decode(texts or "[]")) or ids)
        for worker, start, end, ids, texts in rows
    ]


def _is_on(
    grid: Grid, time: ColumnElement[int], stored_step: int, unit: int = 1
) -> ColumnElement[bool]:
    """Return the condition for a grid's rows. Their `time` counts in units of so many seconds."""
    if grid.spacing == stored_step:
        return time.between(grid.first // unit, int(grid.end // unit))
    # Named one by one, so that the database need not read the rows between them.
    first = math.ceil(grid.first / grid.spacing) * grid.spacing
    return time.in_([start // unit for start in range(first, int(grid.end) + 1, grid.spacing)])
