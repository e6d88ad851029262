"""Exports the sidecar's metrics to an OpenTelemetry receiver, over OTLP/HTTP."""
