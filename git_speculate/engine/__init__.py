"""Runs one race: its lifecycle, its attempts, their commits and crash recovery."""
