"""The server's tables. A change here needs a migration, and a test holds the two together."""

from sqlalchemy import BigInteger, Boolean, Column, Double, MetaData, String, Table, Text

metadata = MetaData()

# The latest report of each worker's current epoch.
workers = Table(
    "workers",
    metadata,
    Column("id", String(128), primary_key=True),
    Column("epoch", String(128), nullable=False),
    Column("sequence", BigInteger, nullable=False),
    Column("first_seen", Double, nullable=False),
    Column("last_seen", Double, nullable=False),
    Column("report_interval", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("histograms", Text, nullable=False),
)
# How far each epoch has come, which is how a repeat is known.
epochs = Table(
    "epochs",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("epoch", String(128), primary_key=True),
    Column("sequence", BigInteger, nullable=False),
)
# The last report of each minute, cut down to a few figures.
history = Table(
    "history",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("minute", BigInteger, primary_key=True, index=True),
    Column("point", Text, nullable=False),
)
incidents = Table(
    "incidents",
    metadata,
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
# Tokens that the server made for itself. It prints them at each start, so they are not hashed.
own_tokens = Table(
    "own_tokens",
    metadata,
    Column("role", String(16), primary_key=True),
    Column("token", Text, nullable=False),
)
