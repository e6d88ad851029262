"""Adds the slices of traffic by which rollouts are judged."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "slices",
        sa.Column("worker", sa.String(128), primary_key=True),
        sa.Column("time", sa.Double, primary_key=True, index=True),
        sa.Column("batch", sa.Text, nullable=False),
    )
