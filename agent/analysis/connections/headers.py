"""Tells the bare header of a stream from a short reply that is complete, by its size alone."""

# A header of a stream has this many bytes on the usual web servers.
_USUAL = range(110, 251)
_LARGEST = 600
# How a reply differs when its client keeps the connection: it has no "Connection: close", or it
# has uvicorn's, Go's or cpp-httplib's lines for a kept connection in its place.
_IF_KEPT_ALIVE = (0, -19, 5, 13)


class HeaderSizes:
    """One server's headers have the same size every time, so each size is learned once."""

    def __init__(self, *, are_sent_early: bool) -> None:
        self._are_sent_early = are_sent_early
        self._headers: set[int] = set()
        self._whole_replies: set[int] = set()

    def is_known_header(self, size: int) -> bool:
        return size in self._headers

    def is_likely_header(self, size: int) -> bool:
        return self._are_sent_early and size in _USUAL and size not in self._whole_replies

    def add_header(self, size: int) -> None:
        if _USUAL.start <= size <= _LARGEST and size not in self._whole_replies:
            self._headers.add(size)

    def add_whole_reply(self, size: int) -> None:
        if size <= _LARGEST:
            self._whole_replies.add(size)
            self._headers.discard(size)

    def add_reply_to_probe(self, size: int) -> None:
        """Other programs ask the same routes as our probes do."""
        for difference in _IF_KEPT_ALIVE:
            self.add_whole_reply(size + difference)
