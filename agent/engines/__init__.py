"""How to talk to each engine: probe it, ask what it is, and generate."""
