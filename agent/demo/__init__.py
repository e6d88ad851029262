"""Simulated engines with known timings, for the demo and for tests."""
