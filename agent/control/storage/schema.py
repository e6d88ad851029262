"""The server's tables. A change here needs a migration, and a test holds the two together."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)

from agent.control.fleet.counts import Counts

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
    # By an operator, or for being gone. The index keeps retired workers from costing anything.
    Column("retired", Double),
    # From when the alerts must look at it, unless it reports again. Null if it was stopped.
    Column("due", Double),
    # The sequence number of its last whole report, while it may post only the changes from that.
    Column("base", BigInteger),
    # The latest of those changes, which its digest and its stored status do not have.
    Column("changes", Text),
    Index("ix_workers_due", "retired", "due", "last_seen", "id"),
)
# The status in each worker's last whole report.
statuses = Table(
    "statuses",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("status", Text, nullable=False),
)
# These two are apart from the status, since they are large and are written less often.
curves = Table(
    "curves",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("runs", Text, nullable=False),
)
histograms = Table(
    "histograms",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("logged", Text, nullable=False),
    Column("scraped", Text, nullable=False),
)
# How far each epoch has come, which is how a repeat is known.
epochs = Table(
    "epochs",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("epoch", String(128), primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    # Here, so that reading the fleet never touches a whole status.
    Column("digest", Text),
    # The id of the last request to recalibrate.
    Column("recalibrate", String(32)),
    # By an operator.
    Column("retired", Double),
    Column("recalibrate_time", Double),
    Column("token_revoked", Double),
)
# The last report of each minute, cut down to a few figures.
history = Table(
    "history",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("minute", BigInteger, primary_key=True, index=True),
    Column("point", Text, nullable=False),
)
# The slices of traffic in each report that had any, for the last two hours.
slices = Table(
    "slices",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("time", Double, primary_key=True, index=True),
    Column("batch", Text, nullable=False),
)
# History by model for each minute, and by worker and model for each 15 minutes.
rollups = Table(
    "rollups",
    metadata,
    Column("scope", String(16), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("step", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("figures", Text, nullable=False),
    Index("ix_rollups_period", "step", "start"),
)
demand = Table(
    "demand",
    metadata,
    Column("model", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True, index=True),
    Column("point", Text, nullable=False),
)
# A model's counts for ten seconds or a minute. `watched` and `served` have a bit for each second.
counts = Table(
    "counts",
    metadata,
    Column("step", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("model", Text, primary_key=True),
    # False for a minute that has changed since its hour was summed.
    Column("is_summed", Boolean, nullable=False),
    Column("watched", BigInteger, nullable=False),
    Column("served", BigInteger, nullable=False),
    *(Column(name, Double, nullable=False) for name in Counts._fields),
)
_IS_UNSUMMED = ~counts.c.is_summed
Index(
    "ix_counts_unsummed", counts.c.start, sqlite_where=_IS_UNSUMMED, postgresql_where=_IS_UNSUMMED
)
hourly_counts = Table(
    "hourly_counts",
    metadata,
    Column("start", BigInteger, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("watched_seconds", Double, nullable=False),
    Column("up_seconds", Double, nullable=False),
    Column("peak", Double, nullable=False),
    *(Column(name, Double, nullable=False) for name in Counts._fields),
)
# What incidents are made of. The worker is empty for an episode of a model.
episodes = Table(
    "episodes",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("source", Text, primary_key=True),
    Column("began", Double, primary_key=True),
    Column("ended", Double, index=True),
    Column("model", Text),
    Column("is_minor", Boolean, nullable=False),
    Column("count", BigInteger, nullable=False),
    Column("total", BigInteger),
    Column("lost", BigInteger),
    Column("trouble", Text, nullable=False),
    Column("subject", Text, nullable=False),
)
# The periods whose history has changed since they were last summarised.
pending_rollups = Table(
    "pending_rollups",
    metadata,
    Column("step", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("done_through", String(128), nullable=False),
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
    Column("rule", Text),
    Column("cause", Text),
    Column("last_time", Double, index=True),
)
# Tokens that the server made for itself. It shows them to its operator, so they are not hashed.
own_tokens = Table(
    "own_tokens",
    metadata,
    Column("role", String(16), primary_key=True),
    Column("token", Text, nullable=False),
)
# A worker's timeline, apart from its incidents.
events = Table(
    "events",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("epoch", String(128), primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("kind", String(32), primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("text", Text, nullable=False),
    Column("cause", Text),
    Column("hint", Text),
    Column("evidence", Text),
    # Where the engine's processes were, for a hang.
    Column("hang", Text),
    # When the findings began, for their end.
    Column("since", Double),
)
worker_tokens = Table(
    "box_tokens",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("worker", String(128), nullable=False),
    Column("hash", String(64), nullable=False, unique=True),
    Column("created", Double, nullable=False),
    Column("last_used", Double),
)
# It has one row: the latest period in which the server could take no reports.
outages = Table(
    "outages",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("began", Double, nullable=False),
    Column("ended", Double, nullable=False),
)
# The switches that are on.
switches = Table("switches", metadata, Column("name", String(32), primary_key=True))
# The open alerts.
alerts = Table(
    "alerts",
    metadata,
    Column("worker", String(128), primary_key=True),
    Column("topic", String(32), primary_key=True),
    Column("opened", Double, nullable=False),
    Column("cleared", Double),
    Column("told", Boolean, nullable=False),
    Column("trouble", Text, nullable=False),
    Column("subject", Text),
    Column("sent_cause", Text),
    Column("changed", Double),
    Column("webhooks", Text),
)
silences = Table(
    "silences",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("match", Text, nullable=False),
    Column("until", Double, nullable=False),
    Column("comment", Text, nullable=False),
)
# Notices on their way. A webhook is known by the hash of its URL.
deliveries = Table(
    "deliveries",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("webhook", String(64), nullable=False),
    Column("created", Double, nullable=False),
    Column("due", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("notice", Text, nullable=False),
)
