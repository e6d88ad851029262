"""The machine's GPUs, with one driver for each vendor."""
