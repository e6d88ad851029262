"""Explains a hang from the stacks of an engine's processes."""
