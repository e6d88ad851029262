"""An engine's phase, starts and faults, from what its parser tells."""
