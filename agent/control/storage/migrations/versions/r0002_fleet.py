"""Digests and wishes, tables for curves and histograms, timelines, box tokens and alerts."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, String, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("epochs", Column("digest", Text))
    op.add_column("epochs", Column("recalibrate", String(32)))
    op.add_column("epochs", Column("retired", Double))
    op.create_table(
        "histograms",
        Column("worker", String(128), primary_key=True),
        Column("logged", Text, nullable=False),
        Column("scraped", Text, nullable=False),
    )
    op.execute("INSERT INTO histograms SELECT id, histograms, '{}' FROM workers")
    with op.batch_alter_table("workers") as workers:
        workers.drop_column("histograms")
    op.create_table(
        "events",
        Column("worker", String(128), primary_key=True),
        Column("epoch", String(128), primary_key=True),
        Column("sequence", BigInteger, primary_key=True),
        Column("kind", String(32), primary_key=True),
        Column("time", Double, nullable=False, index=True),
        Column("text", Text, nullable=False),
    )
    op.create_table(
        "box_tokens",
        Column("id", String(32), primary_key=True),
        Column("worker", String(128), nullable=False),
        Column("hash", String(64), nullable=False, unique=True),
        Column("created", Double, nullable=False),
    )
    op.create_table(
        "curves",
        Column("worker", String(128), primary_key=True),
        Column("runs", Text, nullable=False),
    )
    op.create_table("switches", Column("name", String(32), primary_key=True))
    op.create_table(
        "alerts",
        Column("worker", String(128), primary_key=True),
        Column("topic", String(32), primary_key=True),
        Column("opened", Double, nullable=False),
        Column("cleared", Double),
        Column("told", Boolean, nullable=False),
        Column("trouble", Text, nullable=False),
    )
    op.create_table(
        "silences",
        Column("id", String(32), primary_key=True),
        Column("match", Text, nullable=False),
        Column("until", Double, nullable=False),
        Column("comment", Text, nullable=False),
    )
    op.create_table(
        "deliveries",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("webhook", String(64), nullable=False),
        Column("created", Double, nullable=False),
        Column("due", Double, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("notice", Text, nullable=False),
    )
