"""Workers, their epochs, history and incidents, and the server's own tokens."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "workers",
        Column("id", String(128), primary_key=True),
        Column("epoch", String(128), nullable=False),
        Column("sequence", BigInteger, nullable=False),
        Column("first_seen", Double, nullable=False),
        Column("last_seen", Double, nullable=False),
        Column("report_interval", Double, nullable=False),
        Column("status", Text, nullable=False),
        Column("histograms", Text, nullable=False),
    )
    op.create_table(
        "epochs",
        Column("worker", String(128), primary_key=True),
        Column("epoch", String(128), primary_key=True),
        Column("sequence", BigInteger, nullable=False),
    )
    op.create_table(
        "history",
        Column("worker", String(128), primary_key=True),
        Column("minute", BigInteger, primary_key=True, index=True),
        Column("point", Text, nullable=False),
    )
    op.create_table(
        "incidents",
        Column("worker", String(128), primary_key=True),
        Column("epoch", String(128), primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("time", Double, nullable=False, index=True),
        Column("kind", Text, nullable=False),
        Column("fatal", Boolean, nullable=False),
        Column("count", BigInteger, nullable=False),
        Column("historical", Boolean, nullable=False),
        Column("message", Text, nullable=False),
        Column("hint", Text, nullable=False),
        Column("evidence", Text, nullable=False),
    )
    op.create_table(
        "own_tokens",
        Column("role", String(16), primary_key=True),
        Column("token", Text, nullable=False),
    )
