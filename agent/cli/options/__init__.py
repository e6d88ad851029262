"""Reads the command line, the environment and the config file."""
