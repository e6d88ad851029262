"""Whether an engine is serving, and if not, why."""
