"""Automatic retirement, incidents that can be grouped in SQL, and richer alerts and events."""

import re
from typing import Any

from alembic import op
from sqlalchemy import Column, Double, String, Text, text

revision = "0005"
down_revision = "0004"

_NEW_COLUMNS: dict[str, dict[str, Any]] = {
    "workers": {"retired": Double},
    "epochs": {"recalibrate_time": Double, "token_revoked": Double},
    "incidents": {"cause": Text, "last_time": Double},
    "events": {"cause": Text, "hint": Text, "evidence": Text},
    "box_tokens": {"last_used": Double},
    "alerts": {"subject": Text, "sent_cause": Text, "changed": Double},
}


def upgrade() -> None:
    for table, columns in _NEW_COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, Column(name, kind))
    op.execute(
        "UPDATE workers SET retired = (SELECT retired FROM epochs "
        "WHERE epochs.worker = workers.id AND epochs.epoch = workers.epoch)"
    )
    _fill_incidents()
    op.create_index("ix_workers_retired", "workers", ["retired"])
    op.create_index("ix_incidents_last_time", "incidents", ["last_time"])
    op.create_table(
        "outages",
        Column("name", String(32), primary_key=True),
        Column("began", Double, nullable=False),
        Column("ended", Double, nullable=False),
    )


def _fill_incidents() -> None:
    connection = op.get_bind()
    read = text("SELECT epoch, number, kind, message, rule FROM incidents WHERE worker = :worker")
    write = text(
        "UPDATE incidents SET cause = :cause, last_time = time "
        "WHERE worker = :worker AND epoch = :epoch AND number = :number"
    )
    for worker in connection.scalars(text("SELECT DISTINCT worker FROM incidents")).all():
        rows = [
            {"worker": worker, "epoch": epoch, "number": number, "cause": _cause_of(*fault)}
            for epoch, number, *fault in connection.execute(read, {"worker": worker}).all()
        ]
        connection.execute(write, rows)


def _cause_of(kind: str, message: str, rule: str | None) -> str:
    """An incident's cause as this revision defined it. It must not follow the live code."""
    if rule:
        return f"{kind[:32]} by {rule[:100]}"
    general = re.sub(r"(?:0x[0-9a-f]+|[0-9][0-9.,]*)(?: ?[KMG]i?B)?", "#", message[:400])
    return f"{kind[:32]}: {general[:80]}"
