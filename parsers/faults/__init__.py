"""Finds crashes in a log, and names their causes."""
