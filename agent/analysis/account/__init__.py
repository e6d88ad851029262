"""One account of requests: each that arrives ends in exactly one way, or is still open."""
