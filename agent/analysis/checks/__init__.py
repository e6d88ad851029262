"""The findings: why a worker is slower or failing."""
