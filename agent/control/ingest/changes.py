"""Lays a worker's latest changes over what is stored of its last whole report."""

import copy

import msgspec

from agent.control.fleet.digest import Digest
from agent.control.ingest import estimating
from agent.control.ingest.digesting import load_of, recent_of
from agent.schema.changes import Changes, with_changes
from agent.schema.status import LiveStatus

decode_changes = msgspec.json.Decoder(Changes).decode
_decode_status = msgspec.json.Decoder(LiveStatus).decode


def changed_digest(digest: Digest, json: str, received: float) -> Digest:
    """Return the digest with the present traffic. The rest waits for the next whole report."""
    changes = decode_changes(json)
    traffic = changes.status
    changed = copy.copy(digest)
    changed.time = changes.time
    changed.sent = received
    changed.load = load_of(traffic, digest.health.state)
    changed.recent = recent_of(traffic.recent) if traffic.recent else None
    changed.arrivals = estimating.arrivals_of(traffic, changed, digest, received)
    return changed


def changed_status(status: str, json: str | None) -> LiveStatus:
    if json is None:
        return _decode_status(status)
    try:
        changed = with_changes(msgspec.json.decode(status), msgspec.json.decode(json)["status"])
        return _decode_status(msgspec.json.encode(changed))
    except (ValueError, RecursionError):
        # Only their traffic was checked on arrival, and no sidecar sends the rest wrong.
        return _decode_status(status)
