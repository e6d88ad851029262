"""The sources of figures beside the log."""
