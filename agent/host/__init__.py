"""The machine: its processes, connections and GPUs, and the engines that run on it."""
