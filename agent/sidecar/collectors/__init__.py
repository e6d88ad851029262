"""Asks the engine's API and the hardware, on threads of their own."""
