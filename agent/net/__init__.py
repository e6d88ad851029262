"""Addresses and HTTP."""
