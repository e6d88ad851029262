"""How far the server has counted a worker's requests, time and incidents.

It is part of the stored digest, so a field may be added at the end, with a default.
"""

import msgspec

from agent.control.fleet.troubles import Trouble


class OpenEpisode(msgspec.Struct, array_like=True, gc=False):
    """The row in which a worker's present trouble is recorded."""

    began: float
    # As it was last described. Once that was with the engine's stacks, it stays with them.
    trouble: Trouble
    lost: int | None
    has_stacks: bool = False
    # When the row was last written.
    written: float = 0.0
    # The sidecar was shut down then. It may come back to the same trouble.
    left: float | None = None


class Counted(msgspec.Struct, array_like=True, gc=False):
    """The last report whose counts have been stored. Times are by the server's clock."""

    time: float
    # The sidecar's running totals, in the order of the fields of `Usage`.
    totals: tuple[int, ...] | None = None
    is_serving: bool = False
    starts: int = 0
    goodbye: bool = False
    # The time of the first report since then, if reports are waiting to be counted.
    waiting_since: float | None = None
    # The latest requests that were lost outside an incident, as times and counts.
    losses: tuple[tuple[float, int], ...] = ()
    episode: OpenEpisode | None = None
    # When the last episode ended. The next may be dated back, but no further.
    recovered: float = 0.0
