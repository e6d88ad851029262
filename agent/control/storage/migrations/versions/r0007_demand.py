"""Adds models' demand, the time at which a worker is due, and hangs."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "demand",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True, index=True),
        sa.Column("point", sa.Text, nullable=False),
    )
    op.add_column("events", sa.Column("hang", sa.Text))
    op.add_column("workers", sa.Column("due", sa.Double))
    # Every worker is looked at until its next report says when that is needed.
    op.execute("UPDATE workers SET due = 0")
    op.drop_index("ix_workers_retired", "workers")
    op.create_table(
        "statuses",
        sa.Column("worker", sa.String(128), primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
    )
    op.execute("INSERT INTO statuses (worker, status) SELECT id, status FROM workers")
    op.drop_column("workers", "status")
    op.add_column("workers", sa.Column("base", sa.BigInteger))
    op.add_column("workers", sa.Column("changes", sa.Text))
    op.create_index("ix_workers_due", "workers", ["retired", "due", "last_seen", "id"])
