"""The version and the flags that a worker serves with, which a rollout changes."""

import zlib

import msgspec

from agent.control.fleet.bounds import short
from agent.schema.status import LiveStatus

_encode = msgspec.json.Encoder(order="sorted").encode


class Build(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A part that is unknown is None. The last two are checksums."""

    backend: str | None = None
    version: str | None = None
    settings: int | None = None
    flags: int | None = None

    def may_be(self, other: "Build") -> bool:
        """Return whether the two agree in all that is known of both."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)


class Deployment(msgspec.Struct, array_like=True, gc=False):
    build: Build
    # When the worker first served with this build, by the server's clock.
    since: float


def deployment_of(status: LiveStatus, last: Deployment | None, sent: float) -> Deployment | None:
    """Return the latest deployment that has served. A start shows its settings only bit by bit."""
    if status.phase != "ready" or status.catching_up:
        return last
    build = Build(
        short(status.backend),
        short(status.engine_version),
        zlib.crc32(_encode(status.settings)) if status.settings else None,
        None if status.flags is None else zlib.crc32(_encode(status.flags)),
    )
    if last and last.build == build:
        return last
    return Deployment(build, last.since if last and last.build.may_be(build) else sent)
