"""Log text in, events out. No I/O, no clock and no import from `agent`."""
