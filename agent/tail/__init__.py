"""Sources of log lines: files, their rotations and streams. Knows no log format."""
