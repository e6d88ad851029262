"""What a sidecar keeps across its restarts."""
