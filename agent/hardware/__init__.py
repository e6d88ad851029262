"""The host, its GPUs and its processes."""
