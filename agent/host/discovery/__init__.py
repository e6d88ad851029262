"""Finds the engines that run on this machine, with their addresses and their logs."""
