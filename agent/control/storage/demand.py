"""Each model's demand, by the minute."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import Connection, func, select

from agent.control.fleet.demand import MINUTE, PEAK_MINUTES, DemandPoint
from agent.control.storage.database import as_json, lock, storable, upsert
from agent.control.storage.schema import demand

_decode = msgspec.json.Decoder(DemandPoint).decode


def store(connection: Connection, points: Mapping[str, Sequence[DemandPoint]]) -> None:
    lock(connection, "demand")
    rows = {
        (storable(name), point.time): as_json(point)
        for name, own in points.items()
        for point in own
    }
    listed = [{"model": name, "start": at, "point": point} for (name, at), point in rows.items()]
    upsert(connection, demand, listed)


def latest(connection: Connection) -> dict[str, list[DemandPoint]]:
    """Return each model's last minutes, oldest first, however long ago they were."""
    ends = select(demand.c.model, func.max(demand.c.start).label("start"))
    last = ends.group_by(demand.c.model).subquery()
    query = (
        select(*demand.c["model", "point"])
        .join(last, last.c.model == demand.c.model)
        .where(demand.c.start >= last.c.start - PEAK_MINUTES * MINUTE)
        .order_by(demand.c.start)
    )
    found = defaultdict(list)
    for name, point in connection.execute(query):
        found[name].append(_decode(point))
    return found


def since(connection: Connection, name: str, time: float) -> list[DemandPoint]:
    """Return a model's minutes since then, oldest first."""
    query = select(demand.c.point).where(
        demand.c.model == storable(name), demand.c.start > int(time) - MINUTE
    )
    return [_decode(point) for point in connection.scalars(query.order_by(demand.c.start))]
