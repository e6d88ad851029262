"""Accounts for requests whose KV transfer failed, between a prefill node and a decode node.

The scheduler's line counts the failure. The request's access line then says 500, or 200 if it was
streamed, and nothing links the two lines. So one success is taken back for each failure, and is
given again if a 500 follows.
"""

import msgspec

# The 500 follows within milliseconds, but the log's stamps have whole seconds.
_ANSWER_WITHIN = 2.0


class FailedTransfers(msgspec.Struct, omit_defaults=True):
    # Failures that no other line has told of yet, and the time of the latest.
    unconfirmed: int = 0
    latest: float | None = None
    # Successes that are still to be taken back, since their access lines have yet to come.
    owed: int = 0

    @property
    def is_open(self) -> bool:
        return bool(self.unconfirmed or self.owed)

    def add(self, time: float | None) -> None:
        self.unconfirmed += 1
        self.latest = time

    def expire(self, time: float | None) -> None:
        if time is not None and time - (self.latest or 0) > _ANSWER_WITHIN:
            self.unconfirmed = 0

    def confirm(self) -> bool:
        """Takes another line's report of a failure. True if that one has been counted already."""
        is_counted = self.unconfirmed > 0
        self.unconfirmed -= is_counted
        return is_counted

    def settle(self) -> bool:
        """Takes an access line in place of a success. True if one was owed."""
        is_owed = self.owed > 0
        self.owed -= is_owed
        return is_owed
