"""Clients' recent traffic: its figures, the limits on it, and why it has changed."""
