"""Judgements on an engine's state and traffic, with no I/O and no clock."""
