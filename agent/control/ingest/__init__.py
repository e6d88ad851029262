"""Decodes a report, and works out what it changes. `storage/ingest.py` writes the result."""
