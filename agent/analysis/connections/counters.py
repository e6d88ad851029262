"""The kernel's figures for one connection, at the engine's end. They hold no payload."""

from typing import Literal, NamedTuple

# "left" means that the client has closed its end, and the engine has not.
State = Literal["open", "left", "closed"]


class Counters(NamedTuple):
    # The kernel's own number for the socket, which is never used again.
    id: int
    state: State
    client_port: int
    bytes_in: int
    segments_in: int
    # What the engine has written, and how much of that the client has acknowledged.
    bytes_out: int
    bytes_delivered: int
    segments_out: int
    # Milliseconds since data last came, since data last went, and since any packet last came.
    in_age: int
    out_age: int
    packet_age: int
