"""The process that sits beside an engine."""
