"""enginewatch: a sidecar for inference engines, and its control server."""

__version__ = "0.2.0"
