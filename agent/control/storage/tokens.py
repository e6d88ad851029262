"""The tokens that the server made for itself, and those for single boxes."""

import hashlib
import secrets

import msgspec
from sqlalchemy import Connection, delete, insert, select

from agent.control.storage.database import upsert
from agent.control.storage.schema import box_tokens, own_tokens
from agent.core.report import WorkerId


class WantedToken(msgspec.Struct):
    worker: WorkerId


class BoxToken(msgspec.Struct):
    id: str
    worker: str
    created: float


class IssuedToken(BoxToken):
    # Shown this once.
    token: str


def own(connection: Connection, role: str) -> str:
    made = {"role": role, "token": secrets.token_urlsafe(24)}
    upsert(connection, own_tokens, [made], keep=("token",))
    return str(connection.scalar(select(own_tokens.c.token).where(own_tokens.c.role == role)))


def hash_of(token: str) -> str:
    """A token is random and long, so a fast hash without salt is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def issue(connection: Connection, worker: str, now: float) -> IssuedToken:
    made = IssuedToken(secrets.token_hex(8), worker, now, secrets.token_urlsafe(24))
    row = {"id": made.id, "worker": worker, "created": now, "hash": hash_of(made.token)}
    connection.execute(insert(box_tokens).values(row))
    return made


def revoke(connection: Connection, id: str) -> bool:
    return bool(connection.execute(delete(box_tokens).where(box_tokens.c.id == id)).rowcount)


def listed(connection: Connection) -> list[BoxToken]:
    query = select(*box_tokens.c["id", "worker", "created"]).order_by(box_tokens.c.worker)
    return [BoxToken(*row) for row in connection.execute(query)]


def worker_of(connection: Connection, token_hash: str) -> str | None:
    found = connection.scalar(select(box_tokens.c.worker).where(box_tokens.c.hash == token_hash))
    return None if found is None else str(found)


def revoked(connection: Connection, hashes: set[str]) -> set[str]:
    if not hashes:
        return hashes
    standing = select(box_tokens.c.hash).where(box_tokens.c.hash.in_(hashes))
    return hashes - set(connection.scalars(standing))
