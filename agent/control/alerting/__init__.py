"""Tells webhooks of each trouble once, and of its end."""
