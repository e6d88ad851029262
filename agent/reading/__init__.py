"""From log lines to the engine's state, with no I/O and no clock."""
