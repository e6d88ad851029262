"""Incidents: what went wrong in the fleet, from when to when, and what it cost in requests."""
