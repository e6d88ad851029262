"""The operator's commands, which are delivered in the response to a worker's next report."""

import secrets

from sqlalchemy import Connection, delete, select, update

from agent.control.storage.database import lock, upsert
from agent.control.storage.schema import epochs, switches, workers

# The id of a request that withdraws the one before begins with this.
_CANCELLING = "cancel-"
_PAUSED = "calibration_paused"
_IS_PAUSED = select(switches.c.name).where(switches.c.name == _PAUSED)


def is_calibration_paused(connection: Connection) -> bool:
    return connection.scalar(_IS_PAUSED) is not None


def pause_calibration(connection: Connection, paused: bool) -> None:
    if paused:
        upsert(connection, switches, [{"name": _PAUSED}])
    else:
        connection.execute(delete(switches).where(switches.c.name == _PAUSED))


def ask_to_recalibrate(connection: Connection, name: str, now: float) -> None:
    set_for_current_epoch(connection, name, recalibrate=secrets.token_hex(8), recalibrate_time=now)


def cancel_recalibration(connection: Connection, name: str) -> None:
    request = _CANCELLING + secrets.token_hex(8)
    set_for_current_epoch(connection, name, recalibrate=request, recalibrate_time=None)


def kind_of(request: str) -> str:
    """Return the kind of command that delivers the request with this id."""
    return "cancel_recalibration" if request.startswith(_CANCELLING) else "recalibrate"


def set_for_current_epoch(connection: Connection, name: str, **values: object) -> None:
    lock(connection, "workers", [name])
    current = select(workers.c.epoch).where(workers.c.id == name).scalar_subquery()
    change = update(epochs).where(epochs.c.worker == name, epochs.c.epoch == current)
    connection.execute(change.values(values))
    # Only a whole report is checked against these values.
    connection.execute(update(workers).where(workers.c.id == name).values(base=None))
