"""A few seconds of a worker's traffic, which is what the two sides of a rollout are compared by."""

from typing import Annotated

import msgspec

from agent.schema.problems import UnixTime

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Slice(msgspec.Struct, array_like=True, gc=False):
    """Clients' requests in a few seconds. It is stored as a list, so a new field goes last."""

    end: UnixTime
    seconds: _Figure
    arrivals: _Count = 0
    # None if the engine shows no successful requests.
    successes: _Count | None = None
    # Requests that failed, apart from the rejected ones.
    failed: _Count = 0
    # Requests that were refused for lack of room, timed out, or were abandoned while they waited.
    rejected: _Count = 0
    # The number of successes that the means below are taken over.
    timed: _Count = 0
    # The time that they ran, the time that they waited before, and their prompts' part of the run.
    service: _Figure | None = None
    wait: _Figure | None = None
    prefill: _Figure | None = None
    prompt_tokens: _Figure | None = None
    output_tokens: _Figure | None = None
    cache_hit_ratio: _Figure | None = None
    # The mean number of running requests while any was running.
    batch: _Figure | None = None
