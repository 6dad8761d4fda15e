"""Checks of whether a validated commit can be merged, and whether it has been."""
