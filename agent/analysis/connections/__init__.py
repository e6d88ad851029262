"""What the kernel's counters for an engine's TCP connections show about its clients."""
