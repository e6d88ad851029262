"""How long to wait before another try."""

import random
from typing import NamedTuple

# More doublings would pass any limit, and at last overflow.
_MAX_DOUBLINGS = 32


class Backoff(NamedTuple):
    """Delays in seconds, which double from `first` up to `longest`."""

    first: float
    longest: float
    # Up to this share is taken off at random, so that a fleet does not return at one instant.
    jitter: float = 0.0
    # The longest Retry-After that is honoured.
    longest_asked: float = 300.0

    def delay(self, earlier_failures: int, retry_after: float = 0.0) -> float:
        """Return the wait after a failure. It is added to the wait that the server asked for."""
        doubled = self.first * 2.0 ** min(earlier_failures, _MAX_DOUBLINGS)
        own = min(doubled, self.longest) * random.uniform(1 - self.jitter, 1)
        return min(retry_after, self.longest_asked) + own


def parse_retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header asks for, or 0 if it cannot be read."""
    # A sidecar that reports to no server does without urllib3.
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    try:
        return Retry().parse_retry_after(header)
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
