"""The control server: its API, store and dashboard."""
