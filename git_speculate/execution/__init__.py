"""Runs commands and agents in a race's sandboxes, and records what they do."""
