"""Adds the counts for reports, and makes episodes of the stored faults and spells."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_COUNTS = (
    "requests",
    "failed",
    "late",
    "late_at_least",
    "late_at_most",
    "untimed",
    "output_tokens",
    "paid_seconds",
    "served_seconds",
    "usd",
    "uncounted_seconds",
    "unpriced_seconds",
    "unpriced_tokens",
    "tokenless_requests",
    "tokenless_usd",
)
_ROWS_AT_ONCE = 1000
_WORKERS = """
SELECT id, last_seen, workers.retired, digest FROM workers
JOIN epochs ON epochs.worker = workers.id AND epochs.epoch = workers.epoch
"""
_SPELLS = """
SELECT time, kind, text, cause, hint, evidence FROM events
WHERE worker = :worker AND kind IN ('health', 'silent') ORDER BY time, sequence
"""
_FAULTS = "SELECT * FROM incidents WHERE worker = :worker"
_Row = dict[str, Any]


def upgrade() -> None:
    op.create_table(
        "counts",
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("is_summed", sa.Boolean, nullable=False),
        sa.Column("watched", sa.BigInteger, nullable=False),
        sa.Column("served", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in _COUNTS),
    )
    unsummed = ~sa.column("is_summed", sa.Boolean)
    op.create_index(
        "ix_counts_unsummed", "counts", ["start"], sqlite_where=unsummed, postgresql_where=unsummed
    )
    op.create_table(
        "hourly_counts",
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("watched_seconds", sa.Double, nullable=False),
        sa.Column("up_seconds", sa.Double, nullable=False),
        sa.Column("peak", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in _COUNTS),
    )
    episodes = op.create_table(
        "episodes",
        sa.Column("worker", sa.String(128), primary_key=True),
        sa.Column("source", sa.Text, primary_key=True),
        sa.Column("began", sa.Double, primary_key=True),
        sa.Column("ended", sa.Double, index=True),
        sa.Column("model", sa.Text),
        sa.Column("is_minor", sa.Boolean, nullable=False),
        sa.Column("count", sa.BigInteger, nullable=False),
        sa.Column("total", sa.BigInteger),
        sa.Column("lost", sa.BigInteger),
        sa.Column("trouble", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
    )
    op.add_column("events", sa.Column("since", sa.Double))
    rows = _episodes(op.get_bind())
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        op.bulk_insert(episodes, batch)


def _episodes(connection: sa.Connection) -> Iterator[_Row]:
    for worker, last_seen, retired, stored in connection.execute(sa.text(_WORKERS)).all():
        digest = json.loads(stored or "{}")
        model = digest.get("served_model") or digest.get("model")
        subject = {"worker": worker, "host": digest.get("host"), "model": model}
        common = {
            "worker": worker,
            "model": model and model.replace("\0", "\N{REPLACEMENT CHARACTER}"),
            "subject": json.dumps(subject),
            "is_minor": False,
            "count": 1,
            "total": None,
            "lost": None,
        }
        named = {"worker": worker}
        faults = connection.execute(sa.text(_FAULTS), named).mappings().all()
        events = connection.execute(sa.text(_SPELLS), named).all()
        found = [*_spells(events, retired or last_seen)]
        if trouble := digest.get("trouble"):
            # If the worker's next report has this trouble too, it opens this row again.
            began = trouble.get("since") or last_seen
            ended = max(began, last_seen)
            found.append({"source": "health", "began": began, "ended": ended, "trouble": trouble})
        found += (row for fault in faults for row in _occurrences(fault))
        for row in {(row["source"], row["began"]): row for row in found}.values():
            yield common | row | {"trouble": json.dumps(row["trouble"])}


def _spells(events: Any, gone: float) -> Iterator[_Row]:
    """A spell lasted until the worker's next change of health."""
    ended = None
    for time, kind, text, cause, hint, evidence in reversed(events):
        is_silence = kind == "silent"
        if cause and (ended or is_silence):
            state = cause.partition(" ")[0]
            # The text of a change of health has the state before the reason.
            reason = text.removeprefix(f"{state}: ")
            trouble = {"cause": cause, "state": state, "reason": reason, "hint": hint}
            yield {
                "source": "silence" if is_silence else "health",
                "began": time,
                "ended": max(time, ended or gone),
                "trouble": trouble | {"evidence": json.loads(evidence or "[]")},
            }
        ended = time


def _occurrences(fault: Any) -> Iterator[_Row]:
    """Only the first and the last of a fault's repeats have a time. The rest go with the first."""
    first, total = fault["time"], fault["count"]
    last = fault["last_time"] or first
    trouble = {
        "cause": fault["cause"],
        "state": "fatal" if fault["fatal"] else "survived",
        "kind": fault["kind"],
        "reason": fault["message"],
        "hint": fault["hint"] or None,
        "evidence": json.loads(fault["evidence"]),
    }
    parts = [(first, total, total)]
    if total > 1 and last > first:
        parts = [(first, total - 1, total - 1), (last, 1, total)]
    for time, count, so_far in parts:
        yield {
            "source": f"fault {fault['number']} {fault['epoch']}",
            "began": time,
            "ended": time,
            "is_minor": not fault["fatal"],
            "count": 0 if fault["historical"] else count,
            "total": so_far,
            "trouble": trouble,
        }
