"""Compares two groups of workers on live traffic. docs/internals/rollouts.md has the method."""
