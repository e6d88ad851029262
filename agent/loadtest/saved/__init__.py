"""Reads saved results: our own, and those of other load testers."""
